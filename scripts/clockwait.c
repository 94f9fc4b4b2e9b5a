/* glibc 2.30's pthread_cond_clockwait, for scripts/build-wheel. Boost.Fiber's own schedulers refer to it; the
 * reducer's threads wait in their event loops, so it does no harm that this one follows the wall clock. */
#include <pthread.h>
#include <time.h>

int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                           const struct timespec* deadline) {
  const long second = 1000000000;
  struct timespec now;
  struct timespec until;
  clock_gettime(clock, &now);
  clock_gettime(CLOCK_REALTIME, &until);
  const long nanoseconds = until.tv_nsec + deadline->tv_nsec - now.tv_nsec + second;
  until.tv_sec += deadline->tv_sec - now.tv_sec + nanoseconds / second - 1;
  until.tv_nsec = nanoseconds % second;
  return pthread_cond_timedwait(condition, mutex, &until);
}
