// Number formats, and the vocabulary in which Python describes a variant.
#pragma once

#include "common/scalar.cuh"

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

namespace jax_flash {

using u32 = unsigned;
using i64 = long long;
using scalar::fast_exp2;
using scalar::kLog2E;
using scalar::reinterpret;

inline constexpr u32 kAllLanes = ~0u;
inline constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
inline int lane() { return threadIdx.x % 32; }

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

struct Float8E4M3 {
  using Bits = unsigned char;
  static float widen(Bits x) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<unsigned short>(x)));
    return Float16::widen(halves);
  }
  static unsigned short pack(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

struct Float8E5M2 {
  using Bits = unsigned char;
  static float widen(Bits x) { return Float16::widen(x << 8); }
  static unsigned short pack(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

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
  bool even_width;  // so that two columns can be loaded at once
  bool mask_only;   // full tiles never read it
  int staged_at;    // its offset in a stage of shared memory, or -1 if it is read in place
  int map;          // which tensor map stages it, if it varies by row and column
};

// Python specialises this with `Format` and `kKind` for each operand.
template <int I>
struct OperandTraits;

// How the gradient of an operand is summed; see sm90/operand_gradient.cuh.
enum class GradientShape { kPairs, kRows, kColumns, kTable };

}  // namespace jax_flash
