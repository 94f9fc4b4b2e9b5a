#include "tests/reduce/comparisons.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <set>

#include "common/base/text.hpp"
#include "tests/support/reference.hpp"

namespace allsum::test {
namespace {

using proto::Dtype;
using proto::Op;
using proto::size_of;
using reduce::Kernels;
using reference::Bytes;

constexpr size_t kChunkBytes = 16384;
#if defined(__aarch64__)
constexpr size_t kWidestBlockBytes = 128;
#else
constexpr size_t kWidestBlockBytes = 512;
#endif
constexpr std::byte kUntouched{0xa5};
constexpr size_t kGuardBytes = 67;

// Runs `write` with each set, on a misaligned output between two guards.
template <class Write>
std::string compare_output(KernelSets sets, const std::string& title, Dtype dtype,
                           std::span<const std::byte> expected, Write write) {
  const Bytes untouched(kGuardBytes + expected.size() + kGuardBytes, kUntouched);
  std::string failures;
  for (const reduce::Candidate& set : sets) {
    Bytes buffer = untouched;
    const auto out = std::span(buffer).subspan(kGuardBytes, expected.size());
    write(*set.kernels, out.data());
    std::string problem = reference::difference(dtype, out, expected);
    std::memcpy(out.data(), untouched.data(), out.size());
    if (buffer != untouched) problem = "wrote outside the output";
    if (!problem.empty()) failures += cat(set.kernels->name, " ", title, ": ", problem, "\n");
  }
  return failures;
}

// A copy that ends where its allocation does, so that AddressSanitizer sees any read past it.
const std::byte* misalign(const Bytes& input, size_t bytes, size_t offset, Bytes& storage) {
  storage = Bytes(offset + bytes);
  std::copy_n(input.data(), bytes, storage.data() + offset);
  return storage.data() + offset;
}

// Folds the first `count` elements of the inputs, for each count and operator.
std::string compare_folds(KernelSets sets, Dtype dtype, const std::vector<Bytes>& inputs,
                          const std::set<size_t>& counts) {
  std::string failures;
  std::vector<Bytes> copies(inputs.size());
  std::vector<const std::byte*> pointers(inputs.size());
  for (const Op op : {Op::kSum, Op::kProd, Op::kMax, Op::kMin, Op::kAvg}) {
    const Bytes expected = reference::fold(dtype, op, inputs);
    for (const size_t count : counts) {
      const size_t bytes = count * size_of(dtype);
      for (size_t rank = 0; rank < inputs.size(); ++rank) {
        pointers[rank] = misalign(inputs[rank], bytes, (rank + count) % 64, copies[rank]);
      }
      const std::string failure = compare_output(
          sets, cat(name_of(op), " of ", inputs.size(), " x ", count), dtype,
          std::span(expected).first(bytes), [&](const Kernels& kernels, std::byte* out) {
            kernels.fold(dtype, op, pointers.data(), pointers.size(), out, count, pointers.size());
          });
      failures += failure;
      if (!failure.empty()) break;
    }
  }
  return failures;
}

// 0, 1, each power of two up to the limit, and their neighbours.
std::set<size_t> counts_up_to(size_t limit) {
  std::set<size_t> counts;
  for (size_t count = 1; count <= limit; count *= 2) counts.insert({count - 1, count, count + 1});
  return counts;
}

void append(Bytes& array, Dtype dtype, uint64_t bits) {
  array.resize(array.size() + size_of(dtype));
  std::memcpy(&array[array.size() - size_of(dtype)], &bits, size_of(dtype));
}

Bytes all_values(Dtype dtype) {
  Bytes values;
  for (uint64_t bits = 0; bits >> (8 * size_of(dtype)) == 0; ++bits) append(values, dtype, bits);
  return values;
}

// With either sign: zero, the ends of the subnormals, the largest finite value, Inf, NaN, and the integers
// around the middle of the type, where emulated 64-bit arithmetic carries.
std::set<uint64_t> edge_values(Dtype dtype) {
  const size_t width = 8 * size_of(dtype);
  const uint64_t sign = uint64_t{1} << (width - 1);
  std::set<uint64_t> edges;
  for (const size_t bit :
       {size_t{0}, size_t{7}, size_t{10}, size_t{23}, size_t{52}, width / 2 - 1, width / 2}) {
    if (bit >= width) continue;
    for (const uint64_t border : {uint64_t{1} << bit, sign - (uint64_t{1} << bit)}) {
      for (const uint64_t bits : {border - 1, border, border + 1}) edges.insert({bits, bits ^ sign});
    }
  }
  return edges;
}

std::vector<Bytes> all_pairs(Dtype dtype) {
  std::set<uint64_t> values = edge_values(dtype);
  if (size_of(dtype) == 1) {
    for (uint64_t bits = 0; bits < 256; ++bits) values.insert(bits);
  }
  std::vector<Bytes> pairs(2);
  for (const uint64_t first : values) {
    for (const uint64_t second : values) {
      append(pairs[0], dtype, first);
      append(pairs[1], dtype, second);
    }
  }
  return pairs;
}

// Both half types' borders are multiples of 0x1000 in fp32's bits. bf16's are at 0x8000, and only it has any
// outside fp16's range.
Bytes rounding_borders() {
  Bytes values;
  for (uint64_t magnitude = 0; magnitude < 0x80000000;) {
    for (const uint64_t bits : {magnitude - 1, magnitude, magnitude + 1}) {
      append(values, Dtype::kFloat32, bits);
      append(values, Dtype::kFloat32, bits ^ 0x80000000);
    }
    magnitude += magnitude >= 0x32000000 && magnitude < 0x48000000 ? 0x1000 : 0x8000;
  }
  return values;
}

std::string compare_conversion(KernelSets sets, Dtype from, Dtype to, const Bytes& input) {
  const Bytes expected = reference::convert(from, to, input);
  std::set<size_t> counts = counts_up_to(64);
  counts.insert(input.size() / size_of(from));
  std::string failures;
  for (const size_t count : counts) {
    Bytes copy;
    const std::byte* in = misalign(input, count * size_of(from), 1, copy);
    failures += compare_output(sets, cat("converting ", count, " of ", name_of(from)), to,
                               std::span(expected).first(count * size_of(to)),
                               [&](const Kernels& kernels, std::byte* out) {
                                 if (from == Dtype::kFloat32) return kernels.narrow(to, in, out, count);
                                 kernels.widen(from, in, out, count);
                               });
  }
  return failures;
}

// Every operator, with counts around each vector, block, tile and chunk border, at odd addresses.
std::string compare_counts(KernelSets sets, Dtype dtype) {
  const size_t chunk = kChunkBytes / size_of(dtype);
  std::set<size_t> counts = counts_up_to(chunk);
  counts.insert(chunk + 333);
  return compare_folds(sets, dtype, reference::make_inputs(dtype, 3, chunk + 333, 1), counts) +
         compare_folds(sets, dtype, reference::make_inputs(dtype, 9, chunk + 333, 2), counts);
}

// Every operator, with from 1 to 4096 inputs.
std::string compare_input_counts(KernelSets sets, Dtype dtype) {
  std::string failures;
  for (const size_t ranks : {1, 2, 7, 8, 9, 16, 17, 200, 256, 4096}) {
    const size_t count = (ranks < 4096 ? 2 : 1) * kWidestBlockBytes / size_of(dtype) + 1;
    failures += compare_folds(sets, dtype, reference::make_inputs(dtype, ranks, count, ranks), {1, count});
  }
  return failures;
}

// Every operator on all pairs of 8-bit values, all 16-bit values, and all pairs of the wider types' edge
// cases.
std::string compare_values(KernelSets sets, Dtype dtype) {
  const auto compare = [&](const std::vector<Bytes>& inputs) {
    return compare_folds(sets, dtype, inputs, {inputs[0].size() / size_of(dtype)});
  };
  std::string failures = compare(all_pairs(dtype));
  if (size_of(dtype) <= 2) failures += compare({all_values(dtype)});
  if (size_of(dtype) == 2) failures += compare({all_values(dtype), reference::make_input(dtype, 1, 65536)});
  return failures;
}

// Widening all 16-bit values, and narrowing them and the fp32 values on and beside each rounding border.
std::string compare_conversions(KernelSets sets) {
  static const Bytes borders = rounding_borders();
  std::string failures;
  for (const Dtype half : {Dtype::kFloat16, Dtype::kBfloat16}) {
    failures += compare_conversion(sets, half, Dtype::kFloat32, all_values(half));
    failures += compare_conversion(sets, Dtype::kFloat32, half, borders);
    failures += compare_conversion(sets, half, Dtype::kFloat32, reference::make_input(half, 0, 999));
    failures +=
        compare_conversion(sets, Dtype::kFloat32, half, reference::make_input(Dtype::kFloat32, 0, 999));
  }
  return failures;
}

// Groups with magnitudes of every exponent up to the largest, the smallest and largest mantissas among them,
// whose other values lie on and beside the borders between codes.
Bytes int8_borders() {
  std::vector<float> values;
  for (uint32_t exponent = 0; exponent < 255; ++exponent) {
    for (const uint32_t mantissa : {0x000001, 0x7dffff, 0x7e0000, 0x7e0001, 0x7fffff}) {
      const auto largest = std::bit_cast<float>(exponent << 23 | mantissa);
      const size_t first = values.size();
      for (size_t i = 0; i < proto::kInt8GroupElements; ++i) {
        const float border = largest / 127 * (static_cast<float>((first / 3 + 5 * i) % 254) - 126.5F);
        values.push_back(i % 3 == 0 ? border : std::nextafter(border, i % 3 == 1 ? 0 : largest));
      }
      values[first + exponent % proto::kInt8GroupElements] = exponent % 3 == 0 ? -largest : largest;
    }
  }
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

// The way up, the sum and the way down. Each set's payloads must be the scalar ones, byte for byte.
std::string compare_int8_sums(KernelSets sets, Dtype dtype, const std::vector<Bytes>& inputs) {
  const size_t groups = inputs[0].size() / size_of(dtype) / proto::kInt8GroupElements;
  const auto payload_by = [&](const std::string& title, auto write, std::string& failures) {
    Bytes payload(groups * proto::kInt8GroupBytes);
    write(reduce::kScalar, payload.data());
    failures += compare_output(sets, title, Dtype::kUint8, payload, write);
    return payload;
  };
  std::string failures;
  std::vector<Bytes> copies(inputs.size());
  std::vector<const std::byte*> payloads(inputs.size());
  for (size_t rank = 0; rank < inputs.size(); ++rank) {
    const std::byte* in = misalign(inputs[rank], inputs[rank].size(), 1, copies[rank]);
    const auto quantize = [&](const Kernels& with, std::byte* out) { with.quantize(dtype, in, out, groups); };
    const Bytes payload = payload_by(cat("quantizing ", name_of(dtype)), quantize, failures);
    payloads[rank] = misalign(payload, payload.size(), rank % 64, copies[rank]);
  }
  for (const Op op : {Op::kSum, Op::kAvg}) {
    const std::string title = cat("int8 ", name_of(op), " of ", inputs.size(), " x ", groups, " groups");
    const auto sum = [&](const Kernels& with, std::byte* out) {
      with.sum_quantized(payloads.data(), payloads.size(), out, groups, op == Op::kAvg ? payloads.size() : 1);
    };
    const Bytes result = payload_by(title, sum, failures);
    failures += compare_output(
        sets, title, dtype, reference::fold(dtype, op, inputs, proto::Wire::kInt8),
        [&](const Kernels& with, std::byte* out) { with.dequantize(dtype, result.data(), out, groups); });
  }
  return failures;
}

// With groups around a tile's end, from 1 to 300 inputs, Inf and NaN in most groups, and all 16-bit values.
std::string compare_int8_wire(KernelSets sets) {
  std::string failures = compare_int8_sums(sets, Dtype::kFloat32, {int8_borders()});
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBfloat16}) {
    for (const auto& [ranks, groups] : {std::pair{1, 1}, {2, 127}, {3, 128}, {2, 129}, {9, 300}, {300, 5}})
      failures += compare_int8_sums(
          sets, dtype, reference::make_gradients(dtype, ranks, groups * proto::kInt8GroupElements, groups));
    failures += compare_int8_sums(sets, dtype, reference::make_inputs(dtype, 2, 6400));
    if (size_of(dtype) == 2) failures += compare_int8_sums(sets, dtype, {all_values(dtype)});
  }
  return failures;
}

// The search for NaN and Inf, with every pattern of a value's top 16 bits at some place among finite values.
std::string compare_non_finite_scans(KernelSets sets, Dtype dtype) {
  const size_t size = size_of(dtype);
  const size_t top_bytes = std::min<size_t>(size, 2);
  for (uint32_t top = 0; top < 1U << 8 * top_bytes; top += dtype < Dtype::kFloat16 ? 255 : 1) {
    // The values are misaligned, and the counts leave every kind of tail.
    const size_t count = 1 + top % 151;
    Bytes bytes(1 + count * size, std::byte{0x3b});
    const std::span value = std::span(bytes).subspan(1 + top / 7 % count * size, size);
    std::memcpy(value.last(top_bytes).data(), &top, top_bytes);
    double wide = 0;
    if (dtype >= Dtype::kFloat16)
      std::memcpy(&wide, reference::convert(dtype, Dtype::kFloat64, value).data(), sizeof wide);
    for (const reduce::Candidate& set : sets) {
      if (set.kernels->has_non_finite(dtype, &bytes[1], count) == std::isfinite(wide) ||
          set.kernels->has_non_finite(dtype, nullptr, 0))
        return cat(set.kernels->name, " scan of ", name_of(dtype), " is wrong for the top bits ", top, "\n");
    }
  }
  return {};
}

}  // namespace

std::string compare_with_reference(KernelSets sets) {
  std::string failures = compare_conversions(sets) + compare_int8_wire(sets);
  for (size_t dtype = 0; dtype < proto::kDtypeNames.size(); ++dtype) {
    for (const auto compare :
         {compare_counts, compare_input_counts, compare_values, compare_non_finite_scans})
      failures += compare(sets, static_cast<Dtype>(dtype));
  }
  return failures;
}

}  // namespace allsum::test
