// Number formats, and the vocabulary in which Python describes a variant.
#pragma once

#include "common/scalar.cuh"

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

namespace jax_flash {

using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using scalar::fast_exp2;
using scalar::kLog2E;
using scalar::reinterpret;

inline constexpr u32 kAllLanes = ~0u;
inline constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
inline int lane() { return threadIdx.x % 32; }

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Tells L2 to evict what a copy touches before anything else. Other copies must take no policy:
// with `evict_normal`, TMA's are up to a third slower.
inline u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// The shuffle tells the compiler that the whole warp has one value, fit for a uniform register.
inline int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }

template <int I>
struct Index {
  static constexpr int value = I;
};

// Unlike a plain array it may be empty.
template <class T, int kCount>
struct Array {
  T items[kCount];
  const T& operator[](int i) const { return items[i]; }
};

template <class T>
struct Array<T, 0> {
  const T& operator[](int) const;
};

template <int kCount, class F>
inline void static_for(F f) {
  if constexpr (kCount > 0) {
    static_for<kCount - 1>(f);
    f(Index<kCount - 1>{});
  }
}

// Formats. `Bits` is one stored element and `widen` reads it; `pack` rounds two neighbours.

template <class Stored, class Wide = Stored>
struct Native {
  using Bits = Stored;
  static Wide widen(Bits x) { return x; }
};

struct Float32 : Native<float> {
  static float2 pack(float low, float high) { return {low, high}; }
};

// Stored as float32, and multiplied with 10 bits of mantissa.
struct TensorFloat32 : Float32 {
  static float round(float x) {
    u32 rounded;
#if JAX_FLASH_CAPABILITY >= 90
    // One instruction, where the other takes three.
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#endif
    return reinterpret<float>(rounded);
  }
};

struct BFloat16 {
  using Bits = unsigned short;
  static float widen(Bits x) { return reinterpret<float>(u32{x} << 16); }
  static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

struct Float16 {
  using Bits = unsigned short;
  static float widen(Bits x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
  }
  static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

// Both 8-bit formats saturate. `to_halves` reads two of them as float16. Before sm89 there is no
// instruction, and the bits are moved by hand.

inline float clamp_magnitude(float x, float most) {
  return scalar::maximum(scalar::minimum(x, most), -most);
}

struct Float8E4M3 {
  using Bits = unsigned char;
  static u32 to_halves(unsigned short pair) {
    u32 halves;
#if JAX_FLASH_CAPABILITY >= 89
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
#else
    // The exponent's bias is 8 less than float16's. NaN, all ones, carries into the sign's place.
    const u32 spread = __byte_perm(pair, 0, 0x1404), magnitudes = spread >> 1 & 0x3f803f80;
    const u32 bits = spread & 0x80008000 | magnitudes | (magnitudes + 0x00800080) & 0x40004000;
    asm("mul.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(bits), "r"(0x5c005c00));
#endif
    return halves;
  }
  static float widen(Bits x) { return Float16::widen(to_halves(x)); }
  static unsigned short pack(float low, float high) {
#if JAX_FLASH_CAPABILITY >= 89
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto round = [](float x) {
      return scalar::round_to_float8_e4m3fn(clamp_magnitude(x, 448)) / 256;
    };
    const u32 halves = Float16::pack(round(low), round(high));
    return __byte_perm(halves & 0x80008000 | halves << 1 & 0x7f007f00, 0, 0x31);
#endif
  }
};

struct Float8E5M2 {
  using Bits = unsigned char;
  static u32 to_halves(unsigned short pair) { return __byte_perm(pair, 0, 0x1404); }
  static float widen(Bits x) { return Float16::widen(to_halves(x)); }
  static unsigned short pack(float low, float high) {
#if JAX_FLASH_CAPABILITY >= 89
    unsigned short pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto round = [](float x) {
      return scalar::round_to_float8_e5m2(clamp_magnitude(x, 57344));
    };
    return __byte_perm(Float16::pack(round(low), round(high)), 0, 0x31);
#endif
  }
};

// Two neighbours, rounded to a format.
template <class Format>
using Pair = decltype(Format::pack(0, 0));

template <class Format>
inline float2 unpack(Pair<Format> pair) {
  if constexpr (sizeof(pair) == 4) {
    return {Format::widen(pair), Format::widen(pair >> 16)};
  } else {
    return pair;
  }
}

template <class A, class B>
inline constexpr bool kIsSame = false;
template <class A>
inline constexpr bool kIsSame<A, A> = true;

// Reads element `index` of an array that is aligned to two elements. Neighbours share the load.
template <class Format, class Load>
inline auto widen_from_pair(const void* array, u32 index, Load load) {
  using Bits = typename Format::Bits;
  const bool second = index % 2;
  if constexpr (sizeof(Bits) == 4) {
    const uint2 pair = load(static_cast<const uint2*>(array) + index / 2);
    return Format::widen(reinterpret<Bits>(second ? pair.y : pair.x));
  } else if constexpr (sizeof(Bits) == 2) {
    const u32 pair = load(static_cast<const u32*>(array) + index / 2);
    return Format::widen(static_cast<Bits>(second ? pair >> 16 : pair));
  } else {
    const u32 pair = load(static_cast<const unsigned short*>(array) + index / 2);
    return Format::widen(static_cast<Bits>(second ? pair >> 8 : pair & 0xff));
  }
}

// What is compiled in about an operand of the variant's expressions.
struct OperandKind {
  bool by_row, by_column;
  bool by_distance;  // a table whose index is the same all along a diagonal
  bool even_width;   // so that two columns can be loaded at once
  bool mask_only;    // full tiles never read it
  int staged_at;     // its offset in a stage of shared memory, or -1 if it is read in place
  int map;           // which tensor map stages it, if it varies by row and column
};

// Python specialises this with `Format` and `kKind` for each operand, and for a table by distance
// with `index(at)`.
template <int I>
struct OperandTraits;

// How the gradient of an operand is summed; see common/operand_sums.cuh.
enum class GradientShape { kPairs, kRows, kColumns, kTable };

}  // namespace jax_flash
