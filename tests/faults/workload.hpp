// In-place calls whose results are known in advance, so that they are cheap to check.
#pragma once

#include <allsum/allsum.hpp>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/reference.hpp"

namespace allsum::test {

// Each rank's host, if ranks combine.
using Hosts = std::vector<std::string>;

// Every rank's input and their fold by the reference. A call reads them cyclically from some offset.
struct InputTable {
  // Prime, so that a chunk in the wrong place does not match.
  static constexpr size_t kLength = 16381;

  explicit InputTable(size_t world_size, proto::Dtype type = proto::Dtype::kFloat32,
                      proto::Op operation = proto::Op::kSum, const Hosts& hosts = {});

  proto::Dtype dtype;
  proto::Op op;
  std::vector<reference::Bytes> inputs;
  reference::Bytes folded;
};

struct Shape {
  size_t count = 0;
  proto::Kind kind = proto::Kind::kAllReduce;
  size_t offset = 0;
  int root = 0;
  allsum_wire wire = ALLSUM_ON_DEFAULT;
};

// One rank's part in a call, posted when it is made.
class CheckedCall {
 public:
  CheckedCall(Communicator& comm, const InputTable& table, const Shape& shape);
  CheckedCall(const CheckedCall&) = delete;
  CheckedCall& operator=(const CheckedCall&) = delete;
  // Aborts the communicator if the call may still be using the buffer.
  ~CheckedCall();

  bool is_pending() const { return request_.has_value(); }
  // Waits, and describes the first wrong value, if any. Then it overwrites the buffer as a user would.
  std::string finish();
  const reference::Bytes& buffer() const { return buffer_; }

 private:
  Communicator& comm_;
  proto::Dtype dtype_;
  reference::Bytes buffer_;
  reference::Bytes expected_;
  size_t result_at_ = 0;
  std::optional<Request> request_;
};

// An endless, seeded sequence of all collectives, in three types, with up to three calls in flight.
class Workload {
 public:
  Workload(size_t world_size, size_t most_bytes, const Hosts& hosts = {});

  // Describes the first wrong value if there is one.
  std::string step(Communicator& comm, uint64_t number) const;

 private:
  std::vector<InputTable> tables_;
  size_t most_bytes_;
};

}  // namespace allsum::test
