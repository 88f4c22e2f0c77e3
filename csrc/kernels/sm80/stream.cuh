// The loop of every kernel in this family: a block takes one item, and loads its later steps while
// it computes the earlier ones.
#pragma once

#include "common/items.cuh"
#include "sm80/tiles.cuh"

namespace jax_flash {

template <class Shared>
inline Shared& shared_memory() {
  static_assert(sizeof(Shared) <= kSharedBytes, "the plan underestimates shared memory");
  extern __shared__ __align__(128) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

struct Nothing {
  void operator()(auto&&...) const {}
};

template <class Stage>
struct Stream {
  Stage stages[kStreamStages];
  Step steps[32];
  int count;

  // Calls `load(step, stage)`, and later `compute(step, stage)`, for each of the item's steps.
  // The tiles that the block holds throughout land with the first, ready for `convert_held()`.
  // `begin(step)` is called once all warps are done with the step before, ahead of any new loads.
  template <class ConvertHeld = Nothing, class Begin = Nothing>
  void run(int candidates, auto candidate, auto load, auto compute, ConvertHeld convert_held = {},
           Begin begin = {}) {
    bool is_first = true;
    const auto convert = [&](Stage& stage) {
      if (is_first) convert_held();
      is_first = false;
      stage.convert();
    };
    NO_UNROLL
    for (int done = 0; done < candidates; done += 32) {
      __syncthreads();
      if (threadIdx.x < 32) {
        const Step step = candidate(min(done + lane(), candidates - 1));
        const bool is_step = step.flags && done + lane() < candidates;
        const u32 visited = __ballot_sync(kAllLanes, is_step);
        if (is_step) steps[__popc(visited & ((1u << lane()) - 1))] = step;
        if (lane() == 0) count = __popc(visited);
      }
      __syncthreads();
      run_listed(uniform(count), load, convert, begin, compute);
    }
    // An item with no steps must not end with its held tiles still on their way.
    end_copies();
    await_copies<0>();
  }

 private:
  void run_listed(int listed, auto load, auto convert, auto begin, auto compute) {
    constexpr int kAhead = kStreamStages - 1;
    const auto start = [&](int i) {
      if (i < listed) load(steps[i], stages[u32(i) % kStreamStages]);
      end_copies();
    };
    NO_UNROLL
    for (int i = 0; i < kAhead; ++i) start(i);
    NO_UNROLL
    for (int i = 0; i < listed; ++i) {
      Stage& stage = stages[u32(i) % kStreamStages];
      if constexpr (kAhead == 0) {
        __syncthreads();
        start(i);
      }
      await_copies<kAhead ? kAhead - 1 : 0>();
      convert(stage);
      // This also tells that all are done with the previous step, whose stage is filled next.
      __syncthreads();
      begin(steps[i]);
      if constexpr (kAhead > 0) start(i + kAhead);
      compute(steps[i], stage);
    }
  }
};

}  // namespace jax_flash
