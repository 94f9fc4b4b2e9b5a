// Holds every frame that enters a tap device for a fixed time, then writes it back.
// usage: delay_line TAP MICROSECONDS. Ends when the device is removed.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { kFrames = 8192, kFrameBytes = 9216, kSecond = 1000000000 };

static struct Frame {
  long long due;
  ssize_t size;
  char bytes[kFrameBytes];
} queue[kFrames];

static long long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};
  for (int i = 0; i < IFNAMSIZ - 1 && argv[1][i]; ++i) request.ifr_name[i] = argv[1][i];
  const int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (tap < 0 || ioctl(tap, TUNSETIFF, &request)) {
    perror("delay_line");
    return 1;
  }
  const long long delay = atoll(argv[2]) * 1000;
  prctl(PR_SET_TIMERSLACK, 1);

  for (unsigned long head = 0, tail = 0;;) {
    for (; tail - head < kFrames; ++tail) {
      struct Frame* frame = &queue[tail % kFrames];
      frame->size = read(tap, frame->bytes, kFrameBytes);
      if (frame->size < 0 && errno != EAGAIN) return 0;
      if (frame->size < 0) break;
      frame->due = now() + delay;
    }
    for (; head < tail && queue[head % kFrames].due <= now(); ++head) {
      const struct Frame* frame = &queue[head % kFrames];
      if (write(tap, frame->bytes, frame->size) < 0 && errno == EBADFD) return 0;
    }
    long long wait = head < tail ? queue[head % kFrames].due - now() : kSecond / 2;
    if (wait < 0) wait = 0;
    struct pollfd readable = {tap, tail - head < kFrames ? POLLIN : 0, 0};
    ppoll(&readable, 1, &(struct timespec){wait / kSecond, wait % kSecond}, NULL);
  }
}
