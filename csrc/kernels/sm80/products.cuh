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

// The first of the held tile's rows in the warp's fragment f.
inline u32 first_row(int f) { return (threadIdx.x / 32 * kFragments + f) * 16; }

// result = the warp's rows of left @ right.T
template <int kLeftRows, int kRightRows, int kDepth>
inline void multiply_rows(float (&result)[kFragments][kRightRows / 2],
                          const Tile<kLeftRows, kDepth>& left,
                          const Tile<kRightRows, kDepth>& right) {
  constexpr int kHalf = kProductDepth / 2;
  const auto* const my_left = &left.rows[first_row(0) + lane() % 16][lane() / 16 * kHalf];
  const auto* const my_right = &right.rows[lane() % 8 + lane() / 16 * 8][lane() / 8 % 2 * kHalf];
  clear(result);
  UNROLL
  for (int depth = 0; depth < kDepth; depth += kProductDepth) {
    u32 a[kFragments][4];
    UNROLL
    for (int f = 0; f < kFragments; ++f)
      load_matrices<false>(a[f], my_left + 16 * f * left.kStride + depth);
    UNROLL
    for (int row = 0; row < kRightRows; row += 16) {
      u32 b[4];
      load_matrices<false>(b, my_right + row * right.kStride + depth);
      UNROLL
      for (int f = 0; f < kFragments; ++f) {
        mma(Element{}, &result[f][row / 2], a[f], b[0], b[1]);
        mma(Element{}, &result[f][row / 2 + 4], a[f], b[2], b[3]);
      }
    }
  }
}

// sum += left @ right[:, first : first + 2 * N]
template <int F, int N, int kDepth, int kColumns, class Packed>
inline void accumulate(float (&sum)[F][N], const Packed (&left)[F][kDepth / 4],
                       const Tile<kDepth, kColumns>& right, int first) {
  UNROLL
  for (int depth = 0; depth < kDepth; depth += kProductDepth) {
    u32 a[F][4];
    UNROLL
    for (int f = 0; f < F; ++f) {
      UNROLL
      for (int i = 0; i < 4; ++i) {
        if constexpr (sizeof(Packed) == 4) {
          a[f][i] = left[f][depth / 4 + i];
        } else {
          // The instruction expects terms t and t + 4 where the fragment has 2t and 2t + 1. A sum
          // does not mind, as long as `right` is read in the same order.
          const float2 pair = left[f][depth / 4 + i % 2];
          const float x = i < 2 ? pair.x : pair.y;
          a[f][i] = reinterpret<u32>(kIsSame<Element, TensorFloat32> ? TensorFloat32::round(x) : x);
        }
      }
    }
    UNROLL
    for (int column = 0; column < 2 * N; column += 16) {
      u32 b[4];
      if constexpr (sizeof(Packed) == 4) {
        load_matrices<true>(
            b, &right.rows[lane() % 16][first + lane() / 16 * 8] + depth * right.kStride + column);
      } else {
        const auto* const mine =
            reinterpret_cast<const u32*>(&right.rows[lane_column()][first + lane_row()]);
        UNROLL
        for (int i = 0; i < 4; ++i)
          b[i] = mine[(depth + i % 2) * right.kStride + column + i / 2 * 8];
      }
      UNROLL
      for (int f = 0; f < F; ++f) {
        mma(Element{}, &sum[f][column / 2], a[f], b[0], b[1]);
        mma(Element{}, &sum[f][column / 2 + 4], a[f], b[2], b[3]);
      }
    }
  }
}

// result = left[:, row : row + 16 * F].T @ right[:, column : column + 2 * N], in 16 bits
template <int F, int N, int kDepth, int kLeftColumns, class Right>
inline void multiply_columns(float (&result)[F][N], const Tile<kDepth, kLeftColumns>& left, int row,
                             const Right& right, int column) {
  const auto* const mine = &left.rows[lane() % 8 + lane() / 16 * 8][row + lane() / 8 % 2 * 8];
  clear(result);
  UNROLL
  for (int depth = 0; depth < kDepth; depth += 16) {
    u32 a[F][4];
    UNROLL
    for (int f = 0; f < F; ++f) load_matrices<true>(a[f], mine + depth * left.kStride + 16 * f);
    accumulate(result, a, right.template rows_from<16>(depth), column);
  }
}

}  // namespace jax_flash
