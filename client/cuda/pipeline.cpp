// tests/cuda/remove_waits.py deletes each line of this folder that ends in a `wait:` comment, in turn, and
// expects a test to fail.
#include "client/cuda/pipeline.hpp"

namespace allsum::cuda {
namespace {

void refuse_capture(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver().cuStreamIsCapturing(stream, &status);
  require(result != CUDA_ERROR_STREAM_CAPTURE_IMPLICIT && status == CU_STREAM_CAPTURE_STATUS_NONE,
          "stream capture is not supported: make this call outside the CUDA graph");
}

}  // namespace

Pipeline::Pipeline(const Topology& topology, const Staging& staging, CallOutcomes& outcomes,
                   ProxyThread& proxy, NodeNccl* node, Seconds timeout)
    : topology_(topology),
      staging_(staging),
      progress_(staging.counters()),
      outcomes_(outcomes),
      proxy_(proxy),
      node_(node),
      timeout_(timeout) {
  while (staged_.size() < staging.slots()) staged_.push_back(make_event());
}

Pipeline::~Pipeline() {
  for (const GpuStream* stream : {&main_, &to_host_, &from_host_}) {
    record_error(driver().cuStreamSynchronize(stream->get()), "finish");  // wait: for the calls in flight
  }
}

void Pipeline::warm_up(Seconds limit) {
  if (!node_) return;
  const size_t most = std::min(staging_.slice_bytes(), staging_.scratch_bytes() / topology_.local_size());
  for (const size_t count : {std::min<size_t>(most, 16), most}) {
    const CUdeviceptr all = staging_.scratch(0);
    const CUdeviceptr mine = all + count * topology_.local_rank();
    std::vector<GpuCall> steps = {{Kind::kReduceScatter, all, mine, count},
                                  {Kind::kAllGather, mine, all, count},
                                  {Kind::kReduce, all, all, count},
                                  {Kind::kBroadcast, all, all, count}};
    if (topology_.nodes() == 1) steps.push_back({Kind::kAllReduce, all, all, count});
    for (const GpuCall& step : steps) node_->launch({&step, 1}, main_.get(), limit);
  }
  finish_warm_up(limit);  // wait: so that the program's next allocation meets no spinning kernel
}

void Pipeline::finish_warm_up(Seconds limit) {
  for (const PollBackoff backoff; driver().cuStreamQuery(main_.get()) == CUDA_ERROR_NOT_READY;
       backoff.sleep()) {
    if (backoff.waited() > limit) {
      outcomes_.fail(GpuFailure(ALLSUM_TIMED_OUT, "NCCL's first calls on this node did not finish within ",
                                format_seconds(limit)));
    }
    outcomes_.throw_if_failed();
  }
  report_gpu_fault();
}

void Pipeline::queue(const GpuCall& call, CUstream stream) {
  refuse_capture(stream);
  std::vector<Slice> slices;
  if (topology_.nodes() > 1) {
    slices = cut_into_slices(call, topology_, staging_.slice_bytes(),
                             [this](size_t index) { return staging_.scratch(slices_ + index); });
  }
  const CUresult recorded = driver().cuEventRecord(handover_.get(), stream);
  require(recorded != CUDA_ERROR_INVALID_HANDLE, "the stream is not one of this communicator's GPU");
  check(recorded, "record an event");

  proxy_.add(call, slices);
  const uint64_t number = outcomes_.accepted();
  wait_for(handover_, main_.get());  // wait: for the program to have written its input
  raise(progress_.begun, number, main_);
  if (node_) wait_for(progress_.agreed, number, main_);  // wait: so that NCCL does not spin for a late rank
  if (slices.empty()) within_node(call);

  // Unstaging a slice makes `main` wait for it, which frees its slot for the next slice to be staged.
  const size_t lead = std::min(staging_.slots(), slices.size());
  for (size_t index = 0; index < slices.size() + lead; ++index) {
    if (index >= lead) unstage(slices[index - lead], slices_ + index - lead, call.dtype);
    if (index < slices.size()) stage(slices[index], slices_ + index, call.dtype);
  }
  slices_ += slices.size();

  raise(progress_.finished, number, main_);
  record(handover_, main_);
  wait_for(handover_, stream);  // wait: for the result, before the program goes on
}

void Pipeline::stage(const Slice& slice, uint64_t number, Dtype dtype) {
  launch(slice.before);
  record(handover_, main_);
  wait_for(handover_, to_host_.get());  // wait: for the node's sum and a free slot
  if (slice.from) {
    const size_t bytes = slice.transfer.count * size_of(dtype);
    copy(address_of(staging_.slot(number)), slice.from, bytes, to_host_);
    bytes_to_host_ += bytes;
  }
  raise(progress_.staged, number + 1, to_host_);
  record(staged_[number % staged_.size()], to_host_);
}

void Pipeline::unstage(const Slice& slice, uint64_t number, Dtype dtype) {
  // The `released` counter implies this order, but CUDA cannot see that and might schedule the wait first.
  wait_for(staged_[number % staged_.size()], from_host_.get());  // wait: as cuStreamWaitValue32 requires
  wait_for(progress_.released, number + 1, from_host_);          // wait: for the network
  if (slice.to) {
    const size_t bytes = slice.transfer.count * size_of(dtype);
    copy(slice.to, address_of(staging_.slot(number)), bytes, from_host_);
    bytes_from_host_ += bytes;
  }
  record(handover_, from_host_);
  wait_for(handover_, main_.get());  // wait: for the shard to be back on the GPU
  launch(slice.after);
}

void Pipeline::within_node(const GpuCall& call) {
  if (call.count == 0) return;
  if (node_) {
    launch({&call, 1});
  } else if (call.send != call.recv) {
    copy(call.recv, call.send, call.count * size_of(call.dtype), main_);
  }
}

void Pipeline::launch(std::span<const GpuCall> steps) {
  if (steps.empty()) return;
  node_->launch(steps, main_.get(), timeout_);
  nccl_calls_ += steps.size();
}

void Pipeline::copy(CUdeviceptr to, CUdeviceptr from, size_t bytes, const GpuStream& stream) {
  record_error(driver().cuMemcpyAsync(to, from, bytes, stream.get()), "queue a copy");
}

void Pipeline::record(const GpuEvent& event, const GpuStream& stream) {
  record_error(driver().cuEventRecord(event.get(), stream.get()), "record an event");
}

void Pipeline::wait_for(const GpuEvent& event, CUstream stream) {
  record_error(driver().cuStreamWaitEvent(stream, event.get(), CU_EVENT_WAIT_DEFAULT), "wait for an event");
}

void Pipeline::wait_for(const ProgressCounter& counter, uint64_t count, const GpuStream& stream) {
  record_error(driver().cuStreamWaitValue32(stream.get(), counter.address(), ProgressCounter::word_for(count),
                                            CU_STREAM_WAIT_VALUE_GEQ),
               "make a stream wait for the host");
}

// The default flag puts a fence before the write, so a host that sees the count also sees the earlier copies.
void Pipeline::raise(const ProgressCounter& counter, uint64_t count, const GpuStream& stream) {
  record_error(driver().cuStreamWriteValue32(stream.get(), counter.address(),
                                             ProgressCounter::word_for(count), CU_STREAM_WRITE_VALUE_DEFAULT),
               "make a stream signal the host");
}

// Does not throw: queueing must go on, so that the user's stream waits for all work on its buffers.
void Pipeline::record_error(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  outcomes_.fail(GpuFailure(ALLSUM_SYSTEM_ERROR, "cannot ", action, ": ", describe(result)));
  proxy_.release_all_slices();
}

void Pipeline::report_gpu_fault() {
  const CUresult result = driver().cuStreamQuery(main_.get());
  if (result != CUDA_ERROR_NOT_READY) record_error(result, "use the GPU any more");
}

allsum_cuda_counters Pipeline::counters() const {
  return {.calls = outcomes_.good(),
          .bytes_to_host = bytes_to_host_,
          .bytes_from_host = bytes_from_host_,
          .nccl_calls = nccl_calls_,
          .pinned_bytes = staging_.pinned_bytes(),
          .nodes = topology_.nodes(),
          .gpus_per_node = topology_.local_size()};
}

}  // namespace allsum::cuda
