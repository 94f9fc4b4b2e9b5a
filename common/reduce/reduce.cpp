#include "common/reduce/reduce.hpp"

#include "common/reduce/kernels.hpp"

namespace allsum::reduce {
namespace {

const Kernels& chosen() { return kScalar; }

}  // namespace

void fold(proto::Dtype dtype, proto::Op op, std::span<const std::byte* const> inputs, std::byte* out,
          size_t count) {
  chosen().fold(dtype, op, inputs.data(), inputs.size(), out, count);
}

void narrow(proto::Dtype half, const std::byte* in, std::byte* out, size_t count) {
  chosen().narrow(half, in, out, count);
}

void widen(proto::Dtype half, const std::byte* in, std::byte* out, size_t count) {
  chosen().widen(half, in, out, count);
}

std::string_view instruction_set() { return chosen().name; }

}  // namespace allsum::reduce
