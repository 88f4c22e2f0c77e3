// The scheduler warp decides each step once, and every other warp reads it from this queue.
#pragma once

#include "common/items.cuh"
#include "sm90/barriers.cuh"

namespace jax_flash {

// No reader reports back. The scheduler stays one step ahead of the main loader, which is at most
// its stages ahead of the consumers, who look back one step and depend on every other reader.
struct StepQueue {
  static constexpr int kSize = 8;
  static_assert(kStreamStages + 3 < kSize);

  Stages<Step, kSize> steps;
  Events<kSize> published;
  Barrier taken;  // the main loader has found room for a step

  void init() {
    published.init(1);
    taken.init(1);
  }

  const Step& operator[](u32 n) { return steps[n]; }
  int flags(u32 n) { return uniform(steps[n].flags); }

  // Waits for step n, and tells whether there is one.
  bool has(u32 n) {
    published.wait(n);
    return !(flags(n) & kDone);
  }
};

// The whole scheduler warp runs this.
class Scheduler {
 public:
  explicit Scheduler(StepQueue& queue) : queue(queue) {}

  // `describe(item, take)` is one of the `for_*_item`.
  template <class Describe>
  void run(const ItemOrder& order, Describe describe) {
    for (Item item; order.draw(item);) {
      describe(item, [&](int count, auto candidate) { add_item(count, candidate); });
    }
    finish();
  }

 private:
  StepQueue& queue;
  u32 n = 0;

  // Tries 32 candidates at once. An item that sees nothing still has results to write, and gets
  // a step that is not visited.
  template <class Candidate>
  void add_item(int count, Candidate candidate) {
    int first = kFirst;
    NO_UNROLL
    for (int done = 0; done < count; done += 32) {
      const Step step = candidate(min(done + lane(), count - 1));
      u32 visited = __ballot_sync(kAllLanes, step.flags && done + lane() < count);
      NO_UNROLL
      for (; visited; visited &= visited - 1) {
        // A step is held back until it is known not to be the last.
        if (!first) publish(0);
        write(step, first, __ffs(visited) - 1);
        first = 0;
      }
    }
    if (first) write(candidate(0), kFirst | kPartial, 0);
    publish(kLast);
  }

  void finish() {
    queue.taken.wait(n - 1);
    if (lane() == 0) {
      queue.steps[n].flags = kDone;
      queue.published[n].arrive();
    }
  }

  void write(Step step, int flags, int owner) {
    queue.taken.wait(n - 1);
    step.flags |= flags;
    if (lane() == owner) queue.steps[n] = step;
    __syncwarp();
  }

  void publish(int flags) {
    if (lane() == 0) queue.steps[n].flags |= flags;
    queue.published[n].arrive_as_warp();
    ++n;
  }
};

}  // namespace jax_flash
