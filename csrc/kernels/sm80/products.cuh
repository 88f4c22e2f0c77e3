// A warp's matrix products with mma.sync, for kFragments fragments of 16 rows that share each load.
#pragma once

#include "sm80/tiles.cuh"

namespace jax_flash {

// One instruction sums over 32 bytes.
inline constexpr int kProductDepth = 32 / sizeof(Element::Bits);

#define JAX_FLASH_MMA(Format, instruction)                                 \
  inline void mma(Format, float* sum, const u32(&a)[4], u32 b0, u32 b1) {  \
    asm("mma.sync.aligned." instruction                                    \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));   \
  }
JAX_FLASH_MMA(BFloat16, "m16n8k16.row.col.f32.bf16.bf16.f32")
JAX_FLASH_MMA(Float16, "m16n8k16.row.col.f32.f16.f16.f32")
JAX_FLASH_MMA(TensorFloat32, "m16n8k8.row.col.f32.tf32.tf32.f32")
#undef JAX_FLASH_MMA

// Full precision from three products of the operands' upper and lower halves. They are summed
// apart, because the tensor cores truncate, which would bias a long sum.
inline void mma(Float32, float* sum, const u32 (&a)[4], u32 b0, u32 b1) {
  const auto upper = [](u32 x) {
    return reinterpret<u32>(TensorFloat32::round(reinterpret<float>(x)));
  };
  const auto lower = [&](u32 x) {
    return upper(reinterpret<u32>(reinterpret<float>(x) - reinterpret<float>(upper(x))));
  };
  const u32 a_upper[] = {upper(a[0]), upper(a[1]), upper(a[2]), upper(a[3])};
  const u32 a_lower[] = {lower(a[0]), lower(a[1]), lower(a[2]), lower(a[3])};
  float large[4] = {}, first[4] = {}, second[4] = {};
  mma(TensorFloat32{}, large, a_upper, upper(b0), upper(b1));
  mma(TensorFloat32{}, first, a_lower, upper(b0), upper(b1));
  mma(TensorFloat32{}, second, a_upper, lower(b0), lower(b1));
  // Symmetric in the operands, so that the backward pass rebuilds transposed scores bit for bit.
  UNROLL
  for (int i = 0; i < 4; ++i) sum[i] += large[i] + (first[i] + second[i]);
}

template <int F, int N>
inline void clear(float (&x)[F][N]) {
  UNROLL
  for (int f = 0; f < F; ++f) clear(x[f]);
}

// The first of the held tile's rows in the warp's fragment f. A team of warps has the same rows.
inline u32 first_row(int f) { return (threadIdx.x / 32 / kTeamWarps * kFragments + f) * 16; }

// The left operand of a product with kDepth terms, as the instruction takes it.
template <int kDepth>
struct Rounded {
  static constexpr int kProducts = kDepth / kProductDepth;
  u32 words[kProducts][kFragments][4];

  Rounded() = default;

  explicit Rounded(const float (&x)[kFragments][kDepth / 2]) {
    UNROLL
    for (int f = 0; f < kFragments; ++f) {
      Pair<Element> pairs[kDepth / 4];
      round_to_operand(x[f], pairs);
      set(f, pairs);
    }
  }

  void set(int f, const u32 (&pairs)[kDepth / 4]) {
    UNROLL
    for (int i = 0; i < kDepth / 4; ++i) words[i / 4][f][i % 4] = pairs[i];
  }

  // The instruction expects terms t and t + 4 where the fragment has 2t and 2t + 1. A sum does not
  // mind, as long as the right operand is read in the same order.
  void set(int f, const float2 (&pairs)[kDepth / 4]) {
    UNROLL
    for (int i = 0; i < kDepth / 2; ++i) {
      const float2 pair = pairs[i / 4 * 2 + i % 2];
      const float x = i % 4 < 2 ? pair.x : pair.y;
      words[i / 4][f][i % 4] =
          reinterpret<u32>(kIsSame<Element, TensorFloat32> ? TensorFloat32::round(x) : x);
    }
  }
};

// result = the warp's rows of left @ right.T
template <int kLeftRows, int kRightRows, int kDepth>
inline void multiply_rows(float (&result)[kFragments][kRightRows / 2],
                          const Tile<kLeftRows, kDepth>& left,
                          const Tile<kRightRows, kDepth>& right) {
  constexpr int kHalf = kProductDepth / 2;
  const u32 lane = threadIdx.x % 32;
  clear(result);
  UNROLL
  for (u32 depth = 0; depth < kDepth; depth += kProductDepth) {
    u32 a[kFragments][4];
    UNROLL
    for (int f = 0; f < kFragments; ++f)
      load_matrices<false>(
          a[f], left.at({first_row(0) + lane % 16, 16u * f}, {lane / 16 * kHalf, depth}));
    UNROLL
    for (u32 row = 0; row < kRightRows; row += 16) {
      u32 b[4];
      load_matrices<false>(
          b, right.at({lane % 8 + lane / 16 * 8, row}, {lane / 8 % 2 * kHalf, depth}));
      UNROLL
      for (int f = 0; f < kFragments; ++f) {
        mma(Element{}, &result[f][row / 2], a[f], b[0], b[1]);
        mma(Element{}, &result[f][row / 2 + 4], a[f], b[2], b[3]);
      }
    }
  }
}

// sum += left @ right[depth : depth + kProductDepth, first : first + 2 * N]
template <int F, int N, class Right>
inline void accumulate_once(float (&sum)[F][N], const u32 (&left)[F][4], const Right& right,
                            u32 depth, u32 first) {
  UNROLL
  for (u32 column = 0; column < 2 * N; column += 16) {
    u32 b[4];
    if constexpr (sizeof(Element::Bits) == 2) {
      load_matrices<true>(
          b, right.at({threadIdx.x % 16, depth}, {first + (threadIdx.x & 16) / 2, column}));
    } else {
      UNROLL
      for (int i = 0; i < 4; ++i)
        b[i] = reinterpret<u32>(
            *right.at({lane_column(), depth + i % 2}, {first + lane_row(), column + i / 2 * 8}));
    }
    UNROLL
    for (int f = 0; f < F; ++f) {
      mma(Element{}, &sum[f][column / 2], left[f], b[0], b[1]);
      mma(Element{}, &sum[f][column / 2 + 4], left[f], b[2], b[3]);
    }
  }
}

// sum += left @ right[:, first : first + 2 * N]
template <int N, int kDepth, int kColumns>
inline void accumulate(float (&sum)[kFragments][N], const Rounded<kDepth>& left,
                       const Tile<kDepth, kColumns>& right, int first) {
  UNROLL
  for (int i = 0; i < left.kProducts; ++i)
    accumulate_once(sum, left.words[i], right, i * kProductDepth, first);
}

}  // namespace jax_flash
