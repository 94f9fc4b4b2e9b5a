/* allsum: collectives through a pool of CPU reducers. docs/api.md is the guide.
 *
 * Every function may be called from any thread. All ranks must make the same calls on a communicator in
 * the same order. Buffers are host memory, aligned to their element, with any count up to 2^47.
 *
 * The structs that start with `size` can grow, so a program keeps working with a later library. An earlier
 * one refuses options that set a field which it lacks. */
#ifndef ALLSUM_ALLSUM_H
#define ALLSUM_ALLSUM_H

#include <stddef.h>
#include <stdint.h>

#define ALLSUM_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* After any status from ALLSUM_REFUSED on, the communicator has ended: its unfinished and later calls give
 * that status, their outputs are not to be used, and it touches no buffer again. Destroy it, after
 * allsum_comm_shrink if the status is ALLSUM_PEER_LOST and the others are to go on. */
typedef enum allsum_status {
  ALLSUM_OK = 0,
  ALLSUM_IN_PROGRESS = 1,      /* the call has not finished yet */
  ALLSUM_INVALID_ARGUMENT = 2, /* a bad argument or setting; nothing was started */
  ALLSUM_REFUSED = 3,          /* every reducer turned the job away: token, version, memory or a limit */
  ALLSUM_MISMATCH = 4,         /* ranks disagree on a call or on the job */
  ALLSUM_PEER_LOST = 5,        /* another rank died, left or aborted */
  ALLSUM_POOL_LOST = 6,        /* no reducer could serve all ranks */
  ALLSUM_TIMED_OUT = 7,        /* a rank did not join or make the call in time */
  ALLSUM_ABORTED = 8,          /* allsum_comm_abort was called here */
  ALLSUM_SYSTEM_ERROR = 9      /* this process ran out of memory, threads or descriptors, or CUDA failed */
} allsum_status;

/* Types and operators have NCCL's numbers. */
typedef enum allsum_dtype {
  ALLSUM_INT8 = 0,
  ALLSUM_UINT8 = 1,
  ALLSUM_INT32 = 2,
  ALLSUM_UINT32 = 3,
  ALLSUM_INT64 = 4,
  ALLSUM_UINT64 = 5,
  ALLSUM_FLOAT16 = 6,
  ALLSUM_FLOAT32 = 7,
  ALLSUM_FLOAT64 = 8,
  ALLSUM_BFLOAT16 = 9,
  ALLSUM_FLOAT8_E4M3 = 10,
  ALLSUM_FLOAT8_E5M2 = 11
} allsum_dtype;

/* In C++ its type is fixed, so that it can hold a wire too. */
#if defined(__cplusplus) && __cplusplus >= 201103L
typedef enum allsum_op : int {
#else
typedef enum allsum_op {
#endif
  ALLSUM_SUM = 0,
  ALLSUM_PROD = 1,
  ALLSUM_MAX = 2,
  ALLSUM_MIN = 3,
  ALLSUM_AVG = 4
} allsum_op;

/* The number formats in which a sum or an average can cross the network. docs/api.md defines them. */
typedef enum allsum_wire {
  ALLSUM_ON_DEFAULT = 0, /* the communicator's, for a call of 64 KiB or more that it can carry; else exact */
  ALLSUM_ON_EXACT = 1,
  ALLSUM_ON_FP16 = 2, /* for fp32 */
  ALLSUM_ON_BF16 = 3, /* for fp32 */
  ALLSUM_ON_INT8 = 4  /* for fp32, bf16 and fp16 */
} allsum_wire;

/* Chooses the wire of one call, whatever its size: pass this as the call's `op`, on every rank. The call
 * gives ALLSUM_INVALID_ARGUMENT if that wire cannot carry its type or operator. */
ALLSUM_API allsum_op allsum_op_on_wire(allsum_op op, allsum_wire wire);

/* ---- Communicators ---- */

typedef struct allsum_comm allsum_comm;

/* Start from ALLSUM_OPTIONS_INIT. A field left as it is there comes from the variable named beside it. */
typedef struct allsum_options {
  size_t size;            /* sizeof(allsum_options), so that the struct can grow */
  int rank;               /* RANK, or Open MPI's or Slurm's equivalent */
  int world_size;         /* WORLD_SIZE, likewise */
  const char* servers;    /* ALLSUM_SERVERS */
  const char* job;        /* ALLSUM_JOB. A name given here must be unique to this communicator and launch */
  const char* token;      /* ALLSUM_TOKEN or ALLSUM_TOKEN_FILE */
  const char* wire;       /* ALLSUM_WIRE: "exact", "bf16", "fp16" or "int8". See allsum_wire */
  double timeout_seconds; /* ALLSUM_TIMEOUT: how long a call may go without progress */
  /* The same for creation. If left, it is timeout_seconds. */
  double join_timeout_seconds;
  /* For a communicator over part of a larger job: world_size numbers, which are copied. Messages and log
   * lines then call rank r "rank rank_labels[r]". All ranks should give the same. They follow the ranks
   * through a shrink, and are dropped when a rank joins. */
  const int* rank_labels;
  /* Ranks with the same text combine through shared memory. If left, it is NCCL_HOSTID, or the host's name
   * and boot id. With "" this rank sends its own data, as with ALLSUM_SHARED_MEMORY=0. */
  const char* host_id;
  /* The reducers that the job's hosts run for it, as "SECRET@HOST:PORT,...", for a program that starts
   * `allsum-server --own` on each itself. It then needs no `servers`. If left, those of `allsum run` are
   * found through the pool. "" for none. */
  const char* own_reducers;
  double host_silence_seconds; /* ALLSUM_HOST_SILENCE */
  /* For allsum_comm_join: processes with the same text are taken in together, and `rank` and `world_size`
   * are their places among themselves. If left, this process joins alone and those two play no part. */
  const char* party;
  /* For one of several communicators that have a `job` of their own: the name under which `allsum status`
   * and the metrics show them together, such as allsum_launch_id(), and this rank's number there. If left,
   * they are this communicator's name and the rank's label. */
  const char* launch;
  const int* global_rank;
} allsum_options;

#define ALLSUM_OPTIONS_INIT \
  {sizeof(allsum_options), -1, 0, NULL, NULL, NULL, NULL, 0.0, 0.0, NULL, NULL, NULL, 0.0, NULL, NULL, NULL}

/* Both return once every rank has joined. `options` may be NULL. The n-th communicator that a process creates
 * with no job in its options meets the n-th of the other ranks. */
ALLSUM_API allsum_status allsum_comm_create(const allsum_options* options, allsum_comm** comm);
ALLSUM_API allsum_status allsum_comm_create_from_env(allsum_comm** comm);

/* Finishes the calls in flight, stays until the other ranks hold their results too, and frees the
 * communicator. It does not wait for the others to call it. No other thread may be using `comm`, which may be
 * NULL. */
ALLSUM_API void allsum_comm_destroy(allsum_comm* comm);

/* Ends every unfinished call with ALLSUM_ABORTED and tells the other ranks. Once it returns, no buffer is
 * touched again. The communicator must still be destroyed. */
ALLSUM_API void allsum_comm_abort(allsum_comm* comm);

ALLSUM_API int allsum_comm_rank(const allsum_comm* comm);
ALLSUM_API int allsum_comm_world_size(const allsum_comm* comm);

/* ---- Collectives ----
 *
 * `in` and `out` must not overlap, except in place: the same pointer, or for reduce-scatter and all-gather
 * the smaller buffer being this rank's part of the larger. */

ALLSUM_API allsum_status allsum_allreduce(allsum_comm* comm, const void* in, void* out, size_t count,
                                          allsum_dtype dtype, allsum_op op);
/* `in` has world_size * count elements; rank r gets the reduction of the r-th `count` of them. */
ALLSUM_API allsum_status allsum_reduce_scatter(allsum_comm* comm, const void* in, void* out, size_t count,
                                               allsum_dtype dtype, allsum_op op);
/* `out` has world_size * count elements: every rank's `in`, in rank order. */
ALLSUM_API allsum_status allsum_allgather(allsum_comm* comm, const void* in, void* out, size_t count,
                                          allsum_dtype dtype);
/* `in` is read at the root only. */
ALLSUM_API allsum_status allsum_broadcast(allsum_comm* comm, const void* in, void* out, size_t count,
                                          allsum_dtype dtype, int root);
/* `out` is written at the root only. */
ALLSUM_API allsum_status allsum_reduce(allsum_comm* comm, const void* in, void* out, size_t count,
                                       allsum_dtype dtype, allsum_op op, int root);
ALLSUM_API allsum_status allsum_barrier(allsum_comm* comm);

/* ---- The same, without blocking ----
 *
 * Any number of calls may be in flight. They finish in the order posted, and own their buffers until then,
 * so one call's output cannot be the input of another that is posted before it finishes. */

/* A call's number on its communicator, from 1. It needs no freeing and can be asked about any number of
 * times. */
typedef uint64_t allsum_ticket;

ALLSUM_API allsum_status allsum_iallreduce(allsum_comm* comm, const void* in, void* out, size_t count,
                                           allsum_dtype dtype, allsum_op op, allsum_ticket* ticket);
ALLSUM_API allsum_status allsum_ireduce_scatter(allsum_comm* comm, const void* in, void* out, size_t count,
                                                allsum_dtype dtype, allsum_op op, allsum_ticket* ticket);
ALLSUM_API allsum_status allsum_iallgather(allsum_comm* comm, const void* in, void* out, size_t count,
                                           allsum_dtype dtype, allsum_ticket* ticket);
ALLSUM_API allsum_status allsum_ibroadcast(allsum_comm* comm, const void* in, void* out, size_t count,
                                           allsum_dtype dtype, int root, allsum_ticket* ticket);
ALLSUM_API allsum_status allsum_ireduce(allsum_comm* comm, const void* in, void* out, size_t count,
                                        allsum_dtype dtype, allsum_op op, int root, allsum_ticket* ticket);
ALLSUM_API allsum_status allsum_ibarrier(allsum_comm* comm, allsum_ticket* ticket);

/* The call's outcome. allsum_test and allsum_wait_for give ALLSUM_IN_PROGRESS if it has none yet. */
ALLSUM_API allsum_status allsum_test(allsum_comm* comm, allsum_ticket ticket);
ALLSUM_API allsum_status allsum_wait(allsum_comm* comm, allsum_ticket ticket);
ALLSUM_API allsum_status allsum_wait_for(allsum_comm* comm, allsum_ticket ticket, double seconds);

/* ---- When ranks go and come ----
 *
 * docs/elastic.md is the guide. Each change gives a new communicator, the job's next generation, with the
 * same settings. The ranks that stay come first, in their old order. The old one has then ended, and must
 * still be destroyed. These functions touch no buffer, and wait for this rank's calls to finish or fail. No
 * other thread may post a call meanwhile; allsum_comm_abort ends the wait. */

/* For every survivor, after ALLSUM_PEER_LOST. It gives ALLSUM_PEER_LOST itself if this rank has been given
 * up, or is on a side that is too small to go on. */
ALLSUM_API allsum_status allsum_comm_shrink(allsum_comm* ended, allsum_comm** next);

/* For every rank, between the same two calls: takes in the processes that wait in allsum_comm_join, and drops
 * the ranks that call allsum_comm_leave here or are lost. If nothing changes, `*next` is NULL and `comm` goes
 * on. That costs one small round trip. If a call of this rank has failed, it gives that failure instead. */
ALLSUM_API allsum_status allsum_comm_regroup(allsum_comm* comm, allsum_comm** next);
/* In place of allsum_comm_regroup, for a rank that is to go with no call failing. */
ALLSUM_API allsum_status allsum_comm_leave(allsum_comm* comm);

/* Asks to join the running job of this name, and returns once its ranks have called allsum_comm_regroup. It
 * waits for up to `join_timeout_seconds`, and nothing ends that wait sooner. `options` may be NULL.
 * A joiner whose ALLSUM_CHUNK, ALLSUM_WINDOW or ALLSUM_WIRE is not the job's gets ALLSUM_MISMATCH, and the
 * job goes on. One that vanishes while it is taken in delays the job by ALLSUM_SILENCE, at least 2 s. */
ALLSUM_API allsum_status allsum_comm_join(const allsum_options* options, allsum_comm** comm);

/* Has all ranks treat these as lost, without waiting for any limit. Your word is taken that they do not go on
 * by themselves. It returns at once. */
ALLSUM_API allsum_status allsum_comm_exclude(allsum_comm* comm, const int* ranks, int count);

/* For a framework that replaces lost ranks by itself, each time that it forms a group: tells `allsum run`
 * that this process outlives its peers. */
ALLSUM_API void allsum_report_generation(void);

/* How a communicator differs from the one before it. Set `size` to the struct's size before asking. */
typedef struct allsum_change {
  size_t size;
  int generation; /* 0 for one that was created, whose other fields are 0 too */
  int gone_count; /* ranks of the one before that were lost or have left; 0 on a rank that has joined */
  int joined;     /* this many ranks, the last ones, are new */
  /* The last call of the one before that all who stay had finished; 0 on a new rank. */
  allsum_ticket last_call;
} allsum_change;

/* The first `capacity` ranks that are gone go to `gone` in ascending order, as ranks of the one before. */
ALLSUM_API allsum_status allsum_comm_change(const allsum_comm* comm, allsum_change* change, int* gone,
                                            int capacity);

/* ---- Seeing what happens ---- */

/* Times exact all-reduces with `in_flight` bytes posted at once, in rounds of at least `seconds`, and gives
 * their rate in bytes a second. `link_rate` is what a rank's link carries each way, in the same unit. If the
 * pool alone falls short of that, it also finds how much the workers' own reducers should take, which a job
 * otherwise learns in its first seconds. All ranks call it with the same arguments and no other call under
 * way, and get the same rate. */
ALLSUM_API allsum_status allsum_comm_measure(allsum_comm* comm, double link_rate, size_t in_flight,
                                             double seconds, double* rate);

/* Set `size` to the struct's size before asking. Bytes are payload on the wire, without headers. */
typedef struct allsum_counters {
  size_t size;
  uint64_t calls; /* finished */
  uint64_t bytes_sent;
  uint64_t bytes_received;
  uint64_t zero_bytes_skipped;     /* input that was all zero bits and stayed off the wire */
  uint64_t failovers;              /* times a reducer was taken out of use */
  uint64_t rejoins;                /* times one was taken back, or into a running job */
  uint64_t chunks_replayed;        /* sent again after a failover, for a rank that had missed them */
  uint64_t partial_chunks_dropped; /* half received when the set of reducers changed */
  int reducers;                    /* in the pool */
  int reducers_in_use;
  uint64_t zero_copy_sends; /* they stop on a connection where the kernel copies anyway */
  uint64_t sends;           /* system calls that moved data; with TLS, batches of them */
  uint64_t receives;
  int hosts; /* that send data: the world size unless ranks combine. With one, no call needs the pool */
} allsum_counters;

typedef struct allsum_reducer_counters {
  size_t size;
  const char* address; /* valid until the communicator is destroyed */
  uint64_t bytes_sent;
  uint64_t bytes_received;
  int in_use;
  /* The same on every rank, and new each time that the reducer starts; 0 until it has answered. */
  uint64_t id;
} allsum_reducer_counters;

ALLSUM_API allsum_status allsum_comm_counters(const allsum_comm* comm, allsum_counters* counters);
/* `index` is below allsum_counters.reducers. It means the same reducer on every rank if each entry of the
 * pool leads to one reducer. Own reducers come after those. */
ALLSUM_API allsum_status allsum_comm_reducer_counters(const allsum_comm* comm, int index,
                                                      allsum_reducer_counters* counters);

/* Set `size` to the struct's size before asking. The strings are valid until this thread's next failure or
 * next call of allsum_comm_failure. */
typedef struct allsum_failure {
  size_t size;
  allsum_status status; /* ALLSUM_OK if there is no failure */
  int rank_count;       /* how many ranks are to blame: they are lost or late, or they disagree */
  const char* reducer;  /* the address of the reducer that refused or failed, or NULL */
  allsum_ticket call;   /* the call that timed out or that the ranks disagree on, or 0 */
  const char* message;  /* as from allsum_last_error */
} allsum_failure;

/* Why `comm` has ended. If `comm` is NULL, as after a creation that failed, it gives this thread's last
 * failure. The first `capacity` ranks to blame go to `ranks` in ascending order, as ranks of the communicator
 * and not as labels. They are:
 *
 *   ALLSUM_PEER_LOST  those that died, left or aborted
 *   ALLSUM_TIMED_OUT  those that did not join or make the call, or whose data does not get through
 *   ALLSUM_POOL_LOST  those that some reducer does not hear
 *   ALLSUM_MISMATCH   on a call, those outside the largest group that agrees, in a tie the one with the
 *                     lowest rank; on the job, two whose settings differ, or the one claimed twice
 *
 * After ALLSUM_POOL_LOST and ALLSUM_REFUSED, `reducer` is the pool's first. */
ALLSUM_API allsum_status allsum_comm_failure(const allsum_comm* comm, allsum_failure* failure, int* ranks,
                                             int capacity);

/* This thread's last failure, for a person. Valid until the thread's next failure. */
ALLSUM_API const char* allsum_last_error(void);
ALLSUM_API const char* allsum_status_name(allsum_status status);
ALLSUM_API const char* allsum_version(void);
/* A word that is equal in the processes of one host and network namespace. Valid until this thread's next
 * call of it. */
ALLSUM_API const char* allsum_host_id(void);
/* ALLSUM_JOB, or else the launcher's id of this job, or else "". Valid in the same way. */
ALLSUM_API const char* allsum_launch_id(void);

typedef enum allsum_log_level { ALLSUM_LOG_WARNING = 0, ALLSUM_LOG_INFO = 1 } allsum_log_level;
typedef void (*allsum_log_callback)(allsum_log_level level, const char* line, void* user);

/* Sends the library's log lines to `callback` in place of standard error; NULL undoes that. It is called on
 * the threads that all of a process's communicators share, one line at a time, and must return soon and not
 * call this library. */
ALLSUM_API void allsum_set_log_callback(allsum_log_callback callback, void* user);

/* Logs a warning for each ALLSUM_ variable that is not a setting, once in a process. Creating a communicator
 * does this too. */
ALLSUM_API void allsum_warn_of_unknown_variables(void);

#ifdef __cplusplus
}
#endif

#endif
