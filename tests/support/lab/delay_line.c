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

enum { kFrames = 1 << 16, kLargestFrame = 66000, kRingBytes = 96 << 20, kSecond = 1000000000 };

static struct Frame {
  long long due;
  size_t offset;
  size_t size;
} queue[kFrames];
static unsigned long head, tail;
static char ring[kRingBytes];

// Where the next frame goes, or -1 if there is no room. It goes back to the start early, to stay in cache.
static ssize_t room(void) {
  if (head == tail) return 0;
  if (tail - head == kFrames) return -1;
  const size_t oldest = queue[head % kFrames].offset;
  const struct Frame* newest = &queue[(tail - 1) % kFrames];
  const size_t end = newest->offset + newest->size;
  if (newest->offset < oldest) return oldest - end >= kLargestFrame ? (ssize_t)end : -1;
  if (oldest >= 2 * (end - oldest) + (4 << 20)) return 0;
  if (kRingBytes - end >= kLargestFrame) return (ssize_t)end;
  return oldest >= kLargestFrame ? 0 : -1;
}

static long long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
  for (int i = 0; i < IFNAMSIZ - 1 && argv[1][i]; ++i) request.ifr_name[i] = argv[1][i];
  const int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  // With offloads, packets stay whole and unchecksummed as they do with no delay, and one core keeps up.
  if (tap < 0 || ioctl(tap, TUNSETIFF, &request) || ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)) {
    perror("delay_line");
    return 1;
  }
  const long long delay = atoll(argv[2]) * 1000;
  prctl(PR_SET_TIMERSLACK, 1);

  for (;;) {
    for (ssize_t offset = room(); offset >= 0; offset = room()) {
      const ssize_t size = read(tap, ring + offset, kLargestFrame);
      if (size < 0 && errno != EAGAIN) return 0;
      if (size < 0) break;
      queue[tail++ % kFrames] = (struct Frame){now() + delay, offset, size};
    }
    for (; head < tail && queue[head % kFrames].due <= now(); ++head) {
      const struct Frame* frame = &queue[head % kFrames];
      if (write(tap, ring + frame->offset, frame->size) < 0 && errno == EBADFD) return 0;
    }
    long long wait = head < tail ? queue[head % kFrames].due - now() : kSecond / 2;
    if (wait < 0) wait = 0;
    struct pollfd readable = {tap, room() >= 0 ? POLLIN : 0, 0};
    ppoll(&readable, 1, &(struct timespec){wait / kSecond, wait % kSecond}, NULL);
  }
}
