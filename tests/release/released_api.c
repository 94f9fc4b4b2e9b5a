// The released numbers, layouts and signatures. A change that would break a user's binary fails to compile.
#include <allsum/allsum.h>
#include <allsum/cuda.h>

#define SAME(one, other) _Static_assert((one) == (other), #one)
#define AT(type, field, offset) SAME(offsetof(type, field), offset)
#define TAKES(function, result, ...) SAME(_Generic(&(function), result (*)(__VA_ARGS__): 1, default: 0), 1)

SAME(ALLSUM_OK, 0);
SAME(ALLSUM_IN_PROGRESS, 1);
SAME(ALLSUM_INVALID_ARGUMENT, 2);
SAME(ALLSUM_REFUSED, 3);
SAME(ALLSUM_MISMATCH, 4);
SAME(ALLSUM_PEER_LOST, 5);
SAME(ALLSUM_POOL_LOST, 6);
SAME(ALLSUM_TIMED_OUT, 7);
SAME(ALLSUM_ABORTED, 8);
SAME(ALLSUM_SYSTEM_ERROR, 9);

SAME(ALLSUM_INT8, 0);
SAME(ALLSUM_UINT8, 1);
SAME(ALLSUM_INT32, 2);
SAME(ALLSUM_UINT32, 3);
SAME(ALLSUM_INT64, 4);
SAME(ALLSUM_UINT64, 5);
SAME(ALLSUM_FLOAT16, 6);
SAME(ALLSUM_FLOAT32, 7);
SAME(ALLSUM_FLOAT64, 8);
SAME(ALLSUM_BFLOAT16, 9);
SAME(ALLSUM_FLOAT8_E4M3, 10);
SAME(ALLSUM_FLOAT8_E5M2, 11);

SAME(ALLSUM_SUM, 0);
SAME(ALLSUM_PROD, 1);
SAME(ALLSUM_MAX, 2);
SAME(ALLSUM_MIN, 3);
SAME(ALLSUM_AVG, 4);

SAME(ALLSUM_LOG_WARNING, 0);
SAME(ALLSUM_LOG_INFO, 1);
SAME(ALLSUM_ON_DEFAULT, 0);
SAME(ALLSUM_ON_EXACT, 1);
SAME(ALLSUM_ON_FP16, 2);
SAME(ALLSUM_ON_BF16, 3);
SAME(ALLSUM_ON_INT8, 4);

AT(allsum_options, rank, 8);
AT(allsum_options, world_size, 12);
AT(allsum_options, servers, 16);
AT(allsum_options, job, 24);
AT(allsum_options, token, 32);
AT(allsum_options, wire, 40);
AT(allsum_options, timeout_seconds, 48);
AT(allsum_options, join_timeout_seconds, 56);
AT(allsum_options, rank_labels, 64);
AT(allsum_options, host_id, 72);
AT(allsum_options, own_reducers, 80);
AT(allsum_options, host_silence_seconds, 88);
AT(allsum_options, party, 96);
AT(allsum_options, launch, 104);
AT(allsum_options, global_rank, 112);

AT(allsum_change, generation, 8);
AT(allsum_change, gone_count, 12);
AT(allsum_change, joined, 16);
AT(allsum_change, last_call, 24);

AT(allsum_failure, status, 8);
AT(allsum_failure, rank_count, 12);
AT(allsum_failure, reducer, 16);
AT(allsum_failure, call, 24);
AT(allsum_failure, message, 32);

AT(allsum_counters, calls, 8);
AT(allsum_counters, bytes_sent, 16);
AT(allsum_counters, bytes_received, 24);
AT(allsum_counters, zero_bytes_skipped, 32);
AT(allsum_counters, failovers, 40);
AT(allsum_counters, rejoins, 48);
AT(allsum_counters, chunks_replayed, 56);
AT(allsum_counters, partial_chunks_dropped, 64);
AT(allsum_counters, reducers, 72);
AT(allsum_counters, reducers_in_use, 76);
AT(allsum_counters, zero_copy_sends, 80);
AT(allsum_counters, sends, 88);
AT(allsum_counters, receives, 96);
AT(allsum_counters, hosts, 104);

AT(allsum_reducer_counters, address, 8);
AT(allsum_reducer_counters, bytes_sent, 16);
AT(allsum_reducer_counters, bytes_received, 24);
AT(allsum_reducer_counters, in_use, 32);
AT(allsum_reducer_counters, id, 40);

#define BUFFERS allsum_comm*, const void*, void*, size_t, allsum_dtype

TAKES(allsum_comm_create, allsum_status, const allsum_options*, allsum_comm**);
TAKES(allsum_comm_create_from_env, allsum_status, allsum_comm**);
TAKES(allsum_comm_destroy, void, allsum_comm*);
TAKES(allsum_comm_abort, void, allsum_comm*);
TAKES(allsum_comm_shrink, allsum_status, allsum_comm*, allsum_comm**);
TAKES(allsum_comm_regroup, allsum_status, allsum_comm*, allsum_comm**);
TAKES(allsum_comm_leave, allsum_status, allsum_comm*);
TAKES(allsum_comm_join, allsum_status, const allsum_options*, allsum_comm**);
TAKES(allsum_comm_exclude, allsum_status, allsum_comm*, const int*, int);
TAKES(allsum_report_generation, void, void);
TAKES(allsum_comm_change, allsum_status, const allsum_comm*, allsum_change*, int*, int);
TAKES(allsum_comm_rank, int, const allsum_comm*);
TAKES(allsum_comm_world_size, int, const allsum_comm*);
TAKES(allsum_allreduce, allsum_status, BUFFERS, allsum_op);
TAKES(allsum_reduce_scatter, allsum_status, BUFFERS, allsum_op);
TAKES(allsum_allgather, allsum_status, BUFFERS);
TAKES(allsum_broadcast, allsum_status, BUFFERS, int);
TAKES(allsum_reduce, allsum_status, BUFFERS, allsum_op, int);
TAKES(allsum_barrier, allsum_status, allsum_comm*);
TAKES(allsum_iallreduce, allsum_status, BUFFERS, allsum_op, uint64_t*);
TAKES(allsum_ireduce_scatter, allsum_status, BUFFERS, allsum_op, uint64_t*);
TAKES(allsum_iallgather, allsum_status, BUFFERS, uint64_t*);
TAKES(allsum_ibroadcast, allsum_status, BUFFERS, int, uint64_t*);
TAKES(allsum_ireduce, allsum_status, BUFFERS, allsum_op, int, uint64_t*);
TAKES(allsum_ibarrier, allsum_status, allsum_comm*, uint64_t*);
TAKES(allsum_test, allsum_status, allsum_comm*, uint64_t);
TAKES(allsum_wait, allsum_status, allsum_comm*, uint64_t);
TAKES(allsum_wait_for, allsum_status, allsum_comm*, uint64_t, double);
TAKES(allsum_comm_counters, allsum_status, const allsum_comm*, allsum_counters*);
TAKES(allsum_comm_reducer_counters, allsum_status, const allsum_comm*, int, allsum_reducer_counters*);
TAKES(allsum_comm_failure, allsum_status, const allsum_comm*, allsum_failure*, int*, int);
TAKES(allsum_last_error, const char*, void);
TAKES(allsum_status_name, const char*, allsum_status);
TAKES(allsum_version, const char*, void);
TAKES(allsum_op_on_wire, allsum_op, allsum_op, allsum_wire);
TAKES(allsum_host_id, const char*, void);
TAKES(allsum_launch_id, const char*, void);
TAKES(allsum_comm_measure, allsum_status, allsum_comm*, double, size_t, double, double*);
TAKES(allsum_warn_of_unknown_variables, void, void);
TAKES(allsum_set_log_callback, void, void (*)(allsum_log_level, const char*, void*), void*);

AT(allsum_cuda_options, device, 8);
AT(allsum_cuda_options, nccl, 16);
AT(allsum_cuda_options, host_id, 24);
AT(allsum_cuda_options, pinned_bytes, 32);
AT(allsum_cuda_options, slice_bytes, 40);

AT(allsum_cuda_counters, calls, 8);
AT(allsum_cuda_counters, bytes_to_host, 16);
AT(allsum_cuda_counters, bytes_from_host, 24);
AT(allsum_cuda_counters, nccl_calls, 32);
AT(allsum_cuda_counters, pinned_bytes, 40);
AT(allsum_cuda_counters, nodes, 48);
AT(allsum_cuda_counters, gpus_per_node, 52);

#define GPU_BUFFERS const void*, void*, size_t, int
#define ON_STREAM allsum_cuda_comm*, struct CUstream_st*

TAKES(allsum_cuda_comm_create, allsum_status, const allsum_options*, const allsum_cuda_options*,
      allsum_cuda_comm**);
TAKES(allsum_cuda_comm_create_from_env, allsum_status, allsum_cuda_comm**);
TAKES(allsum_cuda_comm_destroy, void, allsum_cuda_comm*);
TAKES(allsum_cuda_comm_abort, void, allsum_cuda_comm*);
TAKES(allsum_cuda_comm_error, allsum_status, allsum_cuda_comm*);
TAKES(allsum_cuda_comm_failure, allsum_status, allsum_cuda_comm*, allsum_failure*, int*, int);
TAKES(allsum_cuda_comm_set_exit_on_failure, void, allsum_cuda_comm*, int);
TAKES(allsum_cuda_comm_rank, int, const allsum_cuda_comm*);
TAKES(allsum_cuda_comm_world_size, int, const allsum_cuda_comm*);
TAKES(allsum_cuda_allreduce, allsum_status, GPU_BUFFERS, int, ON_STREAM);
TAKES(allsum_cuda_reduce_scatter, allsum_status, GPU_BUFFERS, int, ON_STREAM);
TAKES(allsum_cuda_allgather, allsum_status, GPU_BUFFERS, ON_STREAM);
TAKES(allsum_cuda_broadcast, allsum_status, GPU_BUFFERS, int, ON_STREAM);
TAKES(allsum_cuda_reduce, allsum_status, GPU_BUFFERS, int, int, ON_STREAM);
TAKES(allsum_cuda_last_ticket, uint64_t, const allsum_cuda_comm*);
TAKES(allsum_cuda_test, allsum_status, allsum_cuda_comm*, uint64_t);
TAKES(allsum_cuda_wait, allsum_status, allsum_cuda_comm*, uint64_t);
TAKES(allsum_cuda_wait_for, allsum_status, allsum_cuda_comm*, uint64_t, double);
TAKES(allsum_cuda_comm_shrink, allsum_status, allsum_cuda_comm*, allsum_cuda_comm**);
TAKES(allsum_cuda_comm_regroup, allsum_status, allsum_cuda_comm*, allsum_cuda_comm**);
TAKES(allsum_cuda_comm_leave, allsum_status, allsum_cuda_comm*);
TAKES(allsum_cuda_comm_join, allsum_status, const allsum_options*, const allsum_cuda_options*,
      allsum_cuda_comm**);
TAKES(allsum_cuda_comm_exclude, allsum_status, allsum_cuda_comm*, const int*, int);
TAKES(allsum_cuda_comm_change, allsum_status, const allsum_cuda_comm*, allsum_change*, int*, int);
TAKES(allsum_cuda_comm_counters, allsum_status, allsum_cuda_comm*, allsum_cuda_counters*);
TAKES(allsum_cuda_comm_network, const allsum_comm*, const allsum_cuda_comm*);
TAKES(allsum_cuda_last_error, const char*, void);
