// A warpgroup's asynchronous matrix products, of 64 rows each. Python writes out `wgmma` itself for
// the widths in use, since the instruction names every register.
//
// Touching a product's registers between its issue and its wait makes ptxas serialise all products.
#pragma once

#include "sm90/tiles.cuh"

namespace jax_flash {

// Stops the compiler from moving work on these registers across this point.
template <int N>
inline void pin(float (&x)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i])::"memory");
}

template <int N>
inline void pin(u32 (&x)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i])::"memory");
}

template <class... Registers>
inline void begin_product(Registers&... registers) {
  (pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

inline void end_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until only the latest kPending products are under way. `results` belong to the others.
template <int kPending, class... Registers>
inline void await_products(Registers&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(results), ...);
}

// The low word of a matrix descriptor, in units of 16 bytes: the address, and the distance between
// chunks, which matters only where the sum runs down a tile's rows.
template <int kRows, int kColumns>
inline u32 describe(const Tile<kRows, kColumns>& tile, u32 chunk = 0, u32 row = 0) {
  return shared_address(tile.chunks[chunk][row]) / 16 | kRows * 8 << 16;
}

// What to add to a descriptor to move 16 elements on, `step` times.
template <int kRows>
constexpr u32 along_row(int step) {
  return step / 4 * kRows * 8 + step % 4 * 2;
}
constexpr u32 down_rows(int step) { return step * 128; }

// result = left[first : first + 64] @ right.T, plus any `addends`
template <int kLeftRows, int kRightRows, int kDepth, class... Addends>
inline void multiply_rows(float (&result)[kRightRows / 2], const Tile<kLeftRows, kDepth>& left,
                          u32 first, const Tile<kRightRows, kDepth>& right,
                          const Addends&... addends) {
  const u32 a = describe(left, 0, first), b = describe(right);
  begin_product();
  wgmma_overwrite<false>(result, a, b);
  UNROLL
  for (int step = 1; step < kDepth / 16; ++step) {
    wgmma<false>(result, a + along_row<kLeftRows>(step), b + along_row<kRightRows>(step));
  }
  (addends.add_to(result), ...);
  end_product();
}

// result = left.T @ right, for one chunk of each
template <int N, int kDepth, int kLeftColumns, int kRightColumns>
inline void multiply_columns(float (&result)[N], const Tile<kDepth, kLeftColumns>& left,
                             u32 left_chunk, const Tile<kDepth, kRightColumns>& right,
                             u32 right_chunk) {
  const u32 a = describe(left, left_chunk), b = describe(right, right_chunk);
  begin_product();
  wgmma_overwrite<true>(result, a, b);
  UNROLL
  for (int step = 1; step < kDepth / 16; ++step) {
    wgmma<true>(result, a + down_rows(step), b + down_rows(step));
  }
  end_product();
}

// sum += left @ right, from zero if this term `is_first`
template <int kDepth, int kColumns>
inline void accumulate(float (&sum)[kColumns / 2], u32 (&left)[kDepth / 4],
                       const Tile<kDepth, kColumns>& right, bool is_first) {
  const u32 b = describe(right);
  begin_product(sum, left);
  UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    wgmma(sum, left + 4 * step, b + down_rows(step), step > 0 || !is_first);
  }
  end_product();
}

}  // namespace jax_flash
