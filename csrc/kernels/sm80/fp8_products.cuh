// The products of a few queries with an fp8 cache, which stays narrow until it is in registers.
//
// ldmatrix moves two fp8 elements as one, so it hands out features in another order than mma.sync
// expects. The queries are read in that order too, and the output is put right at the end.
#pragma once

#include "sm80/products.cuh"

namespace jax_flash {

// Loads 16 rows by 16 bytes, as two matrices; lane l gives the address of row l % 16.
template <bool kTransposed>
inline void load_matrices(u32 (&x)[2], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(x[0]), "=r"(x[1])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(x[0]), "=r"(x[1])
                 : "r"(shared_address(row)));
  }
}

// Adds the product of `left`'s 16 terms from `depth` on with a thread's four terms of a column.
template <Fp8 Format, int N, int kDepth>
inline void multiply_bytes(float (&sum)[kFragments][N], int element, const Rounded<kDepth>& left,
                           int depth, u32 bytes) {
  constexpr int kProducts = 16 / kProductDepth;
  struct Words {
    u32 words[kProducts][2];
  };
  struct Pairs {
    Pair<Element> low, high;
  };
  const auto b =
      reinterpret<Words>(Pairs{widen_pair<Format>(bytes, 0), widen_pair<Format>(bytes, 1)});
  UNROLL
  for (int i = 0; i < kProducts; ++i) {
    UNROLL
    for (int f = 0; f < kFragments; ++f) {
      mma(Element{}, &sum[f][element], left.words[depth / kProductDepth + i][f], b.words[i][0],
          b.words[i][1]);
    }
  }
}

// result = the warp's rows of left @ right.T
template <int kLeftRows, int kRightRows, int kDepth, Fp8 Format>
inline void multiply_rows(float (&result)[kFragments][kRightRows / 2],
                          const Tile<kLeftRows, kDepth>& left,
                          const Tile<kRightRows, kDepth, Format>& right) {
  struct alignas(2 * sizeof(Pair<Element>)) Four {
    Pair<Element> low, high;
  };
  clear(result);
  UNROLL
  for (u32 depth = 0; depth < kDepth; depth += 16) {
    Rounded<16> a;
    UNROLL
    for (int f = 0; f < kFragments; ++f) {
      const auto four = [&](u32 row) {
        return *reinterpret_cast<const Four*>(
            left.at({first_row(0) + lane_row(), row}, {2 * lane_column(), depth}));
      };
      const Four above = four(16 * f), below = four(16 * f + 8);
      const Pair<Element> pairs[] = {above.low, below.low, above.high, below.high};
      a.set(f, pairs);
    }
    UNROLL
    for (u32 row = 0; row < kRightRows; row += 16) {
      u32 b[2];
      load_matrices<false>(b, right.at({threadIdx.x % 16, row}, {0, depth}));
      multiply_bytes<Format>(result, row / 2, a, 0, b[0]);
      multiply_bytes<Format>(result, row / 2 + 4, a, 0, b[1]);
    }
  }
}

// sum += left @ right[:, first : first + 2 * N]
template <int N, int kDepth, int kColumns, Fp8 Format>
inline void accumulate(float (&sum)[kFragments][N], const Rounded<kDepth>& left,
                       const Tile<kDepth, kColumns, Format>& right, u32 first) {
  UNROLL
  for (u32 depth = 0; depth < kDepth; depth += 16) {
    UNROLL
    for (u32 column = 0; column < 2 * N; column += 16) {
      u32 b[2];
      load_matrices<true>(b, right.at({threadIdx.x % 16, depth}, {first, column}));
      multiply_bytes<Format>(sum, column / 2, left, depth, __byte_perm(b[0], b[1], 0x6420));
      multiply_bytes<Format>(sum, column / 2 + 4, left, depth, __byte_perm(b[0], b[1], 0x7531));
    }
  }
}

// That leaves each 16 columns of the sum as the 8 even ones and then the 8 odd ones.
template <int N>
inline void order_columns(float (&sum)[N]) {
  UNROLL
  for (int first = 0; first < N; first += 8) {
    float ordered[8];
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const float* const pair = &sum[first + i % 2 * 4 + 2 * half_of(i)];
      const int owner = i / 4 * 2 + lane() % 4 / 2;
      const float low = __shfl_sync(kAllLanes, pair[0], owner, 4);
      const float high = __shfl_sync(kAllLanes, pair[1], owner, 4);
      ordered[i] = lane() % 2 ? high : low;
    }
    UNROLL
    for (int i = 0; i < 8; ++i) sum[first + i] = ordered[i];
  }
}

}  // namespace jax_flash
