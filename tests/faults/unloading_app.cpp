// unloading-app LIBRARY: a rank that loads the library, leaves a communicator open, and unloads it.
#include <allsum/allsum.h>
#include <dlfcn.h>
#include <unistd.h>

int main(int argc, char** argv) {
  for (int time = 0; argc == 2 && time < 2; ++time) {
    void* library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) return 1;
    const auto create = reinterpret_cast<decltype(&allsum_comm_create_from_env)>(
        dlsym(library, "allsum_comm_create_from_env"));
    const auto barrier = reinterpret_cast<decltype(&allsum_barrier)>(dlsym(library, "allsum_barrier"));
    allsum_comm* comm = nullptr;
    if (create(&comm) != ALLSUM_OK || barrier(comm) != ALLSUM_OK) return 1;
    dlclose(library);
    usleep(200'000);  // its threads wake several times meanwhile
  }
  return argc == 2 ? 0 : 1;
}
