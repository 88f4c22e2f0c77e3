// The eight bits of an output that follow its 16-bit rounding, as a signed correction to the bits
// of that rounding in float32. xla/remainder.py does the same.
#pragma once

namespace jax_flash {

struct Remainder {
  using Bits = signed char;
  static constexpr int kShift = kIsSame<Element, Float16> ? 5 : 8;

  static unsigned short pack(float low, float high) {
    const float2 rounded = unpack<Element>(Element::pack(low, high));
    return __byte_perm(in_second_byte(low, rounded.x), in_second_byte(high, rounded.y), 0x51);
  }

  static float restore(float rounded, Bits remainder) {
    return reinterpret<float>(reinterpret<u32>(rounded) + remainder * (1 << kShift));
  }

 private:
  static int in_second_byte(float exact, float rounded) {
    // A cast to integers outside the `asm` would make the compiler keep two copies of the output.
    int difference;
    asm("{ .reg .b32 a, b; mov.b32 a, %1; mov.b32 b, %2; sub.s32 %0, a, b; }"
        : "=r"(difference)
        : "f"(exact), "f"(rounded));
    // A tie can be one too many, and a subnormal float16 far off either way.
    constexpr int kHalfUnit = 128 << kShift;
    if constexpr (kIsSame<Element, Float16>) difference = max(difference, -kHalfUnit);
    return min(difference, kHalfUnit - 1) * (1 << (8 - kShift));
  }
};

}  // namespace jax_flash
