// The scalar operations that translated expressions call, with XLA's results in every corner.
//
// NVRTC declares the math functions itself. A host build, which serves the tests, includes
// <math.h> and <string.h> first and gets stand-ins for the GPU's instructions.
#pragma once

namespace jax_flash::scalar {

// ---- Instructions

#ifdef __CUDA_ARCH__

#define JAX_FLASH_UNARY(name, instruction, on_host)      \
  inline float name(float x) {                           \
    float result;                                        \
    asm(instruction " %0, %1;" : "=f"(result) : "f"(x)); \
    return result;                                       \
  }
#define JAX_FLASH_BINARY(name, instruction, on_host)                 \
  inline float name(float a, float b) {                              \
    float result;                                                    \
    asm(instruction " %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
    return result;                                                   \
  }

#else

#define JAX_FLASH_UNARY(name, instruction, on_host) \
  inline float name(float x) { return on_host; }
#define JAX_FLASH_BINARY(name, instruction, on_host) \
  inline float name(float a, float b) { return on_host; }

#endif

JAX_FLASH_UNARY(fast_exp2, "ex2.approx.ftz.f32", ::exp2f(x))
JAX_FLASH_UNARY(fast_log2, "lg2.approx.ftz.f32", ::log2f(x))
JAX_FLASH_UNARY(fast_sqrt, "sqrt.approx.ftz.f32", ::sqrtf(x))
JAX_FLASH_UNARY(fast_rsqrt, "rsqrt.approx.ftz.f32", 1 / ::sqrtf(x))
// Gives 0 beyond 2^126, which `full_range_reciprocal` avoids at the price of rescaling.
JAX_FLASH_UNARY(fast_reciprocal, "rcp.approx.ftz.f32", 1 / x)
JAX_FLASH_UNARY(full_range_reciprocal, "rcp.approx.f32", 1 / x)
// Its relative error is at most 2^-11, which suits 16-bit inputs only.
JAX_FLASH_UNARY(coarse_tanh, "tanh.approx.f32", ::tanhf(x))
JAX_FLASH_BINARY(maximum, "max.NaN.f32", a > b || a != a ? a : b)
JAX_FLASH_BINARY(minimum, "min.NaN.f32", a < b || a != a ? a : b)

#undef JAX_FLASH_UNARY
#undef JAX_FLASH_BINARY

template <class To, class From>
inline To reinterpret(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &x, sizeof(result));
  return result;
}

// ---- Any type

template <class T>
inline T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
inline T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

template <class T>
inline constexpr bool kSigned = static_cast<T>(-1) < static_cast<T>(1);

template <class T>
inline T sign(T x) {
  if constexpr (kSigned<T>) {
    if (x < 0) return -1;
  }
  return x > 0 ? 1 : x;
}

// ---- Integers, which wrap

template <class T>
inline constexpr int kBits = 8 * sizeof(T);

// The bits of x, zero-extended to an unsigned type that C++ does not promote.
template <class T>
inline auto bits_of(T x) {
  if constexpr (sizeof(T) == 8) {
    return static_cast<unsigned long long>(x);
  } else {
    return static_cast<unsigned>(x) & (~0u >> (32 - kBits<T>));
  }
}

template <class T>
inline T add(T a, T b) {
  return static_cast<T>(bits_of(a) + bits_of(b));
}

template <class T>
inline T subtract(T a, T b) {
  return static_cast<T>(bits_of(a) - bits_of(b));
}

template <class T>
inline T multiply(T a, T b) {
  return static_cast<T>(bits_of(a) * bits_of(b));
}

template <class T>
inline T negate(T x) {
  return subtract<T>(0, x);
}

template <class T>
inline T magnitude(T x) {
  return x < 0 ? negate(x) : x;
}

template <class T>
inline T divide(T a, T b) {
  if (b == 0) return static_cast<T>(-1);
  return kSigned<T> && b == static_cast<T>(-1) ? negate(a) : static_cast<T>(a / b);
}

template <class T>
inline T remainder(T a, T b) {
  if (b == 0) return a;
  return kSigned<T> && b == static_cast<T>(-1) ? 0 : static_cast<T>(a % b);
}

template <class T>
inline T invert(T x) {
  return static_cast<T>(~x);
}

inline bool invert(bool x) { return !x; }

template <class T>
inline T shift_left(T x, T by) {
  return bits_of(by) < kBits<T> ? static_cast<T>(bits_of(x) << by) : 0;
}

template <class T>
inline T shift_right_logical(T x, T by) {
  return bits_of(by) < kBits<T> ? static_cast<T>(bits_of(x) >> by) : 0;
}

template <class T>
inline T shift_right_arithmetic(T x, T by) {
  const int count = bits_of(by) < kBits<T> ? static_cast<int>(by) : kBits<T> - 1;
  if constexpr (kSigned<T>) {
    return static_cast<T>(x >> count);
  } else {
    return x >> (kBits<T> - 1) ? invert<T>(invert(x) >> count) : static_cast<T>(x >> count);
  }
}

template <class T>
inline T count_ones(T x) {
#ifdef __CUDA_ARCH__
  return static_cast<T>(__popcll(bits_of(x)));
#else
  return static_cast<T>(__builtin_popcountll(bits_of(x)));
#endif
}

template <class T>
inline T count_leading_zeros(T x) {
#ifdef __CUDA_ARCH__
  const int of_64 = __clzll(bits_of(x));
#else
  const int of_64 = x ? __builtin_clzll(bits_of(x)) : 64;
#endif
  return static_cast<T>(of_64 - (64 - kBits<T>));
}

// Float to integer: towards zero, clamped to the range, and 0 for NaN.
template <class To, class From>
inline To saturate(From x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(From) == 4 && sizeof(To) == 4) {
    return kSigned<To> ? static_cast<To>(__float2int_rz(x)) : static_cast<To>(__float2uint_rz(x));
  }
#endif
  constexpr To kHighest = static_cast<To>(~0ull >> (64 - kBits<To> + kSigned<To>));
  constexpr To kLowest = static_cast<To>(~kHighest);
  if (x >= static_cast<From>(kHighest)) return kHighest;
  if (x <= static_cast<From>(kLowest)) return kLowest;
  return x == x ? static_cast<To>(x) : 0;
}

// ---- Floats

inline constexpr float kLog2E = 1.4426950408889634f;

inline bool is_finite(float x) { return ::fabsf(x) <= 3.4028234663852886e38f; }
inline bool is_finite(double x) { return ::fabs(x) <= 1.7976931348623157e308; }

// Calls that share a divisor share its reciprocal.
inline float fast_div(float a, float b) { return a * full_range_reciprocal(b); }
inline float fast_exp(float x) { return fast_exp2(x * kLog2E); }
inline float fast_log(float x) { return fast_log2(x) * (1 / kLog2E); }
inline float fast_logistic(float x) { return fast_reciprocal(1 + fast_exp2(x * -kLog2E)); }

// The series keeps the relative error small near zero, where the quotient cancels.
inline float fast_tanh(float x) {
  const float square = x * x;
  const float series = x + x * square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315)));
  const float quotient = 1 - 2 * fast_reciprocal(1 + fast_exp2(x * (2 * kLog2E)));
  return square < 0.0625f ? series : quotient;
}

// Rounds to even in a format with these mantissa bits and this least normal exponent.
template <int kMantissa, int kLeastExponent>
inline float round_to_format(float x, float highest, bool has_infinity) {
  const int exponent = maximum<int>(reinterpret<unsigned>(x) >> 23 & 0xff, kLeastExponent + 127);
  const float binade = reinterpret<float>(minimum(exponent, 253) << 23);
  const float per_binade = reinterpret<float>((254 - minimum(exponent, 253)) << 23);
  const float rounded = ::rintf(x * per_binade * (1 << kMantissa)) / (1 << kMantissa) * binade;
  const float overflow = x * reinterpret<float>(has_infinity ? 0x7f800000 : 0x7fc00000);
  return ::fabsf(rounded) > highest ? overflow : rounded;
}

inline float round_to_bfloat16(float x) {
#ifdef __CUDA_ARCH__
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return reinterpret<float>(pair);
#else
  return round_to_format<7, -126>(x, 3.3895313892515355e38f, true);
#endif
}

inline float round_to_float16(float x) {
#ifdef __CUDA_ARCH__
  asm("{ .reg .f16 narrow; cvt.rn.f16.f32 narrow, %0; cvt.f32.f16 %0, narrow; }" : "+f"(x));
  return x;
#else
  return round_to_format<10, -14>(x, 65504.0f, true);
#endif
}

inline float round_to_float8_e5m2(float x) { return round_to_format<2, -14>(x, 57344.0f, true); }
inline float round_to_float8_e4m3fn(float x) { return round_to_format<3, -6>(x, 448.0f, false); }

}  // namespace jax_flash::scalar
