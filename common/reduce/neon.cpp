// NEON, which every 64-bit Arm processor has.
#include <arm_neon.h>

#include "common/reduce/vector_kernels.hpp"

namespace allsum::reduce {
namespace {

struct Neon {
  using Arch = xsimd::neon64;
  static constexpr bool kConvertsFp16 = true;

  template <class Bits>
  static Bits read(const std::byte* at) {
    Bits bits;
    std::memcpy(&bits, at, sizeof(bits));
    return bits;
  }
  template <class Bits>
  static void write(std::byte* at, Bits bits) {
    std::memcpy(at, &bits, sizeof(bits));
  }

  static int32x4_t load_codes(const std::byte* at, uint16_t) {
    return vreinterpretq_s32_u32(vmovl_u16(read<uint16x4_t>(at)));
  }
  static int32x4_t load_codes(const std::byte* at, uint8_t) {
    return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read<uint32_t>(at))))));
  }
  static int32x4_t load_codes(const std::byte* at, int8_t) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(at)))));
  }
  static float32x4_t load_fp16(const std::byte* at) { return vcvt_f32_f16(read<float16x4_t>(at)); }

  static void store_codes(std::byte* at, int32x4_t codes, uint16_t) { write(at, vmovn_s32(codes)); }
  static void store_codes(std::byte* at, int32x4_t codes, uint8_t) {
    const int16x4_t words = vmovn_s32(codes);
    write(at, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(words, words))), 0));
  }
  static void store_fp16(std::byte* at, float32x4_t values) { write(at, vcvt_f16_f32(values)); }

  static int32_t largest(int32x4_t integers) { return vmaxvq_s32(integers); }
};

}  // namespace

constinit const Kernels kNeon = vector::KernelsFor<Neon>::named("neon");

}  // namespace allsum::reduce
