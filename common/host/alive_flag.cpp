#include "common/host/alive_flag.hpp"

#include <cerrno>

namespace allsum::host {

void AliveFlag::initialise() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&mutex_, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

void AliveFlag::lower() {
  gone_ = true;
  pthread_mutex_unlock(&mutex_);
}

bool AliveFlag::is_gone() {
  const int result = pthread_mutex_trylock(&mutex_);
  if (result == EOWNERDEAD) {
    gone_ = true;
    pthread_mutex_consistent(&mutex_);
  }
  if (result == 0 || result == EOWNERDEAD) pthread_mutex_unlock(&mutex_);
  return gone_;
}

}  // namespace allsum::host
