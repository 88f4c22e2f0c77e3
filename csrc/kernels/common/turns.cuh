// Sums the queries' gradient across blocks in a fixed order, so that every run gives the same bits.
//
// The column tiles that a row tile visits take turns by rank. The first stores its share in
// float32, the next ones add theirs, and the final one loads the sum, adds its own and rounds the
// result. A turn only ever waits for an item with an earlier ticket, which some block is already
// running.
#pragma once

#include "common/fragment.cuh"
#include "common/steps.cuh"

namespace jax_flash {

// A block's place in the line for one tile of the gradient.
struct Turn {
  u32* counter;
  u32 rank;

  // One thread calls each of these on behalf of its block.
  void await() const {
    u32 current;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(current) : "l"(counter) : "memory");
    } while (current != rank);
  }

  void pass() const {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(counter), "r"(rank + 1) : "memory");
  }
};

struct QueryGradient {
  void* rounded;
  float* sums;    // for each tile, in the order of the registers that hold it
  u32* counters;  // the ticket, then whose turn it is at each tile
  Sequences shape;

  static i64 tile(const Call& call, const Step& step) {
    return call.flat_head(step.example, step.head) * call.row_tiles() + u32(step.row) / kTileRows;
  }

  Turn turn(const Call& call, const Step& step) const {
    return {counters + 1 + tile(call, step), u32(step.flags) >> kRankShift};
  }
};

}  // namespace jax_flash
