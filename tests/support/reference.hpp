// What a result means, written plainly and sharing no code with the kernels, and inputs to try it on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "proto/wire.hpp"

namespace allsum::reference {

using Bytes = std::vector<std::byte>;

// One rank's input, which differs by rank, position and seed. Floating-point positions are of the same kind
// on every rank: most are ordinary, so that folds of many ranks stay finite, and the rest hold subnormals,
// zeros of both signs, extremes, Inf, NaN or arbitrary bits.
Bytes make_input(proto::Dtype dtype, size_t rank, size_t count, uint64_t seed = 0);
std::vector<Bytes> make_inputs(proto::Dtype dtype, size_t ranks, size_t count, uint64_t seed = 0);

// Values like a gradient's, for the int8 wire, on which those of make_input() would spoil nearly every group.
// Their scale changes along the buffer. There are runs of zeros on one rank or on all, and a rare Inf or NaN.
Bytes make_gradient(proto::Dtype dtype, size_t rank, size_t count, uint64_t seed = 0);
std::vector<Bytes> make_gradients(proto::Dtype dtype, size_t ranks, size_t count, uint64_t seed = 0);

// The fold of equally long inputs in their order.
Bytes fold(proto::Dtype dtype, proto::Op op, std::span<const Bytes> inputs,
           proto::Wire wire = proto::Wire::kExact);

// The same for ranks that combine, as docs/api.md defines it. `hosts` has each rank's; empty if none combine.
Bytes fold_by_hosts(proto::Dtype dtype, proto::Op op, std::span<const Bytes> inputs,
                    std::span<const std::string> hosts, proto::Wire wire = proto::Wire::kExact);

// Between floating-point types, rounding to nearest even.
Bytes convert(proto::Dtype from, proto::Dtype to, std::span<const std::byte> in);

// Describes the first difference. Empty if the bits are the same, any NaN being equal to any other.
std::string difference(proto::Dtype dtype, std::span<const std::byte> actual,
                       std::span<const std::byte> expected);

}  // namespace allsum::reference
