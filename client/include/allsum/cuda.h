/* allsum for GPU buffers: NCCL inside a node, reducers between nodes. docs/cuda.md is the guide.
 *
 * A rank is one GPU, driven by a process or a thread of its own. All ranks must make the same calls on a
 * communicator in the same order. Every function may be called from any thread. */
#ifndef ALLSUM_CUDA_H
#define ALLSUM_CUDA_H

#include <allsum/allsum.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st; /* what cudaStream_t and CUstream point to */
struct ncclComm;    /* what ncclComm_t points to */

/* ---- Communicators ---- */

typedef struct allsum_cuda_comm allsum_cuda_comm;

/* Start from ALLSUM_CUDA_OPTIONS_INIT. Each field's comment gives the source of its default. */
typedef struct allsum_cuda_options {
  size_t size; /* sizeof(allsum_cuda_options), so that the struct can grow */
  int device;  /* the GPU of `nccl`, or else the calling thread's current one */
  /* Your communicator, of all ranks or of this node's. The library splits its own off it, and never aborts
   * or destroys yours. It also gives the rank and world size, if neither the options nor a launcher do.
   * It must not have splitShare, with which aborting the child would abort it too. If it is blocking, NCCL
   * gives the split no time limit. */
  struct ncclComm* nccl;
  const char* host_id; /* NCCL_HOSTID, or the host's name and boot id. Ranks with the same one share a node */
  size_t pinned_bytes; /* ALLSUM_CUDA_MEMORY: the most pinned memory for this GPU */
  size_t slice_bytes;  /* ALLSUM_CUDA_SLICE: how much a GPU copies at a time */
} allsum_cuda_options;

#define ALLSUM_CUDA_OPTIONS_INIT {sizeof(allsum_cuda_options), -1, NULL, NULL, 0, 0}

/* Both return once every rank has joined. Either options pointer may be NULL. Nodes with unequal numbers of
 * ranks are refused on every rank, with ALLSUM_MISMATCH. `rank_labels` is not supported. */
ALLSUM_API allsum_status allsum_cuda_comm_create(const allsum_options* options,
                                                 const allsum_cuda_options* cuda_options,
                                                 allsum_cuda_comm** comm);
ALLSUM_API allsum_status allsum_cuda_comm_create_from_env(allsum_cuda_comm** comm);

/* Waits for the calls in flight and frees the communicator. Like cudaFree, it may wait for the whole GPU.
 * No other thread may be using `comm`. */
ALLSUM_API void allsum_cuda_comm_destroy(allsum_cuda_comm* comm);

/* Ends every unfinished call with ALLSUM_ABORTED, lets its stream go on, and tells the other ranks. A call
 * owns its buffers until its stream has passed it, even then. The communicator must still be destroyed. */
ALLSUM_API void allsum_cuda_comm_abort(allsum_cuda_comm* comm);

/* ALLSUM_OK, or the failure that ended the communicator. It never blocks. A failure releases the stream, so
 * ask this after synchronizing: ALLSUM_OK then means that every call that the stream has passed is good. */
ALLSUM_API allsum_status allsum_cuda_comm_error(allsum_cuda_comm* comm);

/* As allsum_comm_failure: why `comm` has ended or, if it is NULL, this thread's last failure in a function of
 * this header. */
ALLSUM_API allsum_status allsum_cuda_comm_failure(allsum_cuda_comm* comm, allsum_failure* failure, int* ranks,
                                                  int capacity);

/* For a program that does not ask allsum_cuda_comm_error before it uses a result. While `enabled` is not 0, a
 * failure with a call unfinished prints one line and ends the process with _exit(1), before any stream goes
 * on. This rank's own allsum_cuda_comm_abort does not. It is off at first. */
ALLSUM_API void allsum_cuda_comm_set_exit_on_failure(allsum_cuda_comm* comm, int enabled);

ALLSUM_API int allsum_cuda_comm_rank(const allsum_cuda_comm* comm);
ALLSUM_API int allsum_cuda_comm_world_size(const allsum_cuda_comm* comm);

/* ---- Collectives ----
 *
 * Arguments, their order and the in-place forms are NCCL's. `dtype` and `op` take allsum's constants or
 * NCCL's, which have the same numbers; `op` also takes allsum_op_on_wire(). Each call is ordered on `stream`
 * and returns at once. Calls on one communicator run in the order made, whatever their streams. A stream
 * under capture is refused. */

ALLSUM_API allsum_status allsum_cuda_allreduce(const void* send, void* recv, size_t count, int dtype, int op,
                                               allsum_cuda_comm* comm, struct CUstream_st* stream);
/* `send` has world_size * count elements. */
ALLSUM_API allsum_status allsum_cuda_reduce_scatter(const void* send, void* recv, size_t count, int dtype,
                                                    int op, allsum_cuda_comm* comm,
                                                    struct CUstream_st* stream);
/* `recv` has world_size * count elements. */
ALLSUM_API allsum_status allsum_cuda_allgather(const void* send, void* recv, size_t count, int dtype,
                                               allsum_cuda_comm* comm, struct CUstream_st* stream);
/* `send` is read at the root only. */
ALLSUM_API allsum_status allsum_cuda_broadcast(const void* send, void* recv, size_t count, int dtype,
                                               int root, allsum_cuda_comm* comm, struct CUstream_st* stream);
/* `recv` is written at the root only. */
ALLSUM_API allsum_status allsum_cuda_reduce(const void* send, void* recv, size_t count, int dtype, int op,
                                            int root, allsum_cuda_comm* comm, struct CUstream_st* stream);

/* ---- The outcome of one call ---- */

/* The number of the latest call that was accepted, from 1; 0 before the first. */
ALLSUM_API allsum_ticket allsum_cuda_last_ticket(const allsum_cuda_comm* comm);

/* ALLSUM_OK once the GPU holds the call's whole and good result. allsum_cuda_test and allsum_cuda_wait_for
 * give ALLSUM_IN_PROGRESS until there is an outcome. None of these calls CUDA. */
ALLSUM_API allsum_status allsum_cuda_test(allsum_cuda_comm* comm, allsum_ticket ticket);
ALLSUM_API allsum_status allsum_cuda_wait(allsum_cuda_comm* comm, allsum_ticket ticket);
ALLSUM_API allsum_status allsum_cuda_wait_for(allsum_cuda_comm* comm, allsum_ticket ticket, double seconds);

/* ---- When nodes go and come ----
 *
 * These are the functions of "When ranks go and come" in allsum.h, by whole nodes: if a rank is lost, is
 * excluded or leaves, its node's other ranks are given up and get ALLSUM_PEER_LOST. The next generation has
 * the same GPU and settings, that of allsum_cuda_comm_set_exit_on_failure too, and pinned memory of its own.
 * A failed call owns its buffers until its stream has passed it, which these do not wait for.
 *
 * A job on one node holds no connection until it first regroups, and from then on needs the pool for that.
 * Joiners find a job by its name alone, so a communicator on host memory that regroups needs another. */

ALLSUM_API allsum_status allsum_cuda_comm_shrink(allsum_cuda_comm* ended, allsum_cuda_comm** next);
/* It waits for this rank's calls, so the GPU must reach them. `*next` is NULL if nothing changes. */
ALLSUM_API allsum_status allsum_cuda_comm_regroup(allsum_cuda_comm* comm, allsum_cuda_comm** next);
/* For every rank of a node. One that regroups instead gets ALLSUM_PEER_LOST. */
ALLSUM_API allsum_status allsum_cuda_comm_leave(allsum_cuda_comm* comm);

/* For every rank of a new node. In `options`, `rank` and `world_size` are places within the node, and if left
 * come from `nccl`, or else from LOCAL_RANK and LOCAL_WORLD_SIZE or their like. `party` defaults to the host
 * id. A node gets ALLSUM_MISMATCH if it has a member's host id, or differs from the job in its number of
 * GPUs, ALLSUM_CUDA_MEMORY, ALLSUM_CUDA_SLICE or ALLSUM_WIRE. The job then goes on, as it does if the
 * joiner's NCCL fails or has not started within half of the limit on joining. */
ALLSUM_API allsum_status allsum_cuda_comm_join(const allsum_options* options,
                                               const allsum_cuda_options* cuda_options,
                                               allsum_cuda_comm** comm);

/* Excludes the whole nodes of these ranks, which may include this rank's own. */
ALLSUM_API allsum_status allsum_cuda_comm_exclude(allsum_cuda_comm* comm, const int* ranks, int count);

ALLSUM_API allsum_status allsum_cuda_comm_change(const allsum_cuda_comm* comm, allsum_change* change,
                                                 int* gone, int capacity);

/* ---- Counters and errors ---- */

/* Set `size` to the struct's size before asking. */
typedef struct allsum_cuda_counters {
  size_t size;
  uint64_t calls;           /* finished and good */
  uint64_t bytes_to_host;   /* copies queued from this GPU to pinned memory */
  uint64_t bytes_from_host; /* copies queued in the other direction */
  uint64_t nccl_calls;      /* collectives queued inside the node */
  uint64_t pinned_bytes;
  int nodes;
  int gpus_per_node;
} allsum_cuda_counters;

ALLSUM_API allsum_status allsum_cuda_comm_counters(allsum_cuda_comm* comm, allsum_cuda_counters* counters);

/* This GPU's host communicator, for allsum_comm_counters and allsum_comm_reducer_counters. NULL if all
 * ranks share one node. Valid until `comm` is destroyed. */
ALLSUM_API const allsum_comm* allsum_cuda_comm_network(const allsum_cuda_comm* comm);

/* The message of this thread's last failure in a function of this header. */
ALLSUM_API const char* allsum_cuda_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
