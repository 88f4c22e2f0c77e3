// How the warps of a block divide their work and hand data to each other.
//
// The first warpgroup produces: its warps schedule, load and store, with few registers. The other
// kWarpgroups consume: they run the matrix products and everything between them.
#pragma once

#include <cuda/ptx>

namespace jax_flash {

namespace ptx = cuda::ptx;

inline constexpr int kConsumerWarps = 4 * kWarpgroups;

// True in one lane. Unlike a test of the lane, it lets the compiler keep to uniform registers.
inline bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Racecheck does not see that one lane arrives for its warp. For it all lanes arrive, and a single
// thread's arrival counts as many.
#ifdef JAX_FLASH_RACECHECK
inline constexpr u32 kArrivingLanes = 32;
#else
inline constexpr u32 kArrivingLanes = 1;
#endif

struct Barrier {
  cuda::std::uint64_t state;

  void init(u32 arrivals) { ptx::mbarrier_init(&state, arrivals * kArrivingLanes); }

  void make_up_for_lanes() {
    if constexpr (kArrivingLanes > 1) ptx::mbarrier_arrive(&state, kArrivingLanes - 1);
  }

  // The whole warp calls this, and then its elected lane arrives with `lanes_came`.
  void bring_other_lanes() {
    if (kArrivingLanes > 1 && !is_elected()) ptx::mbarrier_arrive(&state);
  }

  void arrive(bool lanes_came = false) {
    if (!lanes_came) make_up_for_lanes();
    ptx::mbarrier_arrive(&state);
  }

  // One arrival for the whole warp.
  void arrive_as_warp() {
    __syncwarp();
    if (kArrivingLanes > 1 || lane() == 0) ptx::mbarrier_arrive(&state);
  }

  // Arrives once the thread's `cp.async` copies have landed.
  void arrive_after_copies() {
    make_up_for_lanes();
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
                 :
                 : "r"(shared_address(&state))
                 : "memory");
  }

  // The phase also waits for this many bytes of asynchronous copies.
  void arrive_expecting(u32 bytes, bool lanes_came = false) {
    if (!lanes_came) make_up_for_lanes();
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state,
                                   bytes);
  }

  // Phases count from 0. Phase -1 is over from the start.
  void wait(u32 phase) {
    while (!ptx::mbarrier_try_wait_parity(&state, phase % 2)) {
    }
  }
};

// One event for each use of something, on barriers that are taken in rotation.
template <int kCount>
struct Events {
  Barrier barriers[kCount];

  void init(u32 arrivals) {
    UNROLL
    for (int i = 0; i < kCount; ++i) barriers[i].init(arrivals);
  }
  Barrier& operator[](u32 use) { return barriers[use % kCount]; }
  void wait(u32 use) { (*this)[use].wait(use / kCount); }
  // For use `use - kCount`, if there was one.
  void wait_for_previous(u32 use) { (*this)[use].wait(use / kCount - 1); }
};

// Guards kStages buffers that a loader fills and the consumers read.
template <int kStages>
struct Pipeline {
  Events<kStages> filled, released;

  void init(u32 loader_arrivals = 1, u32 reader_warps = kConsumerWarps) {
    filled.init(loader_arrivals);
    released.init(reader_warps);
  }
  Barrier& acquire(u32 use) {
    released.wait_for_previous(use);
    return filled[use];
  }
  void wait(u32 use) { filled.wait(use); }
  void release(u32 use) { released[use].arrive_as_warp(); }
};

template <class T, int kStages>
struct Stages {
  T stages[kStages];
  T& operator[](u32 use) { return stages[use % kStages]; }
};

// For a kernel that does without. It still takes a byte: NVRTC lays out [[no_unique_address]]
// wrongly.
template <class T>
struct Stages<T, 0> {
  T& operator[](u32) { return *reinterpret_cast<T*>(this); }
};

// Orders ordinary accesses to shared memory before those of the copy engine and the tensor cores.
inline void fence_shared() { ptx::fence_proxy_async(ptx::space_shared); }

inline void sync_named(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

inline void arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Consumer warpgroups take turns to issue their products, which keeps their other work apart.
struct Rotation {
  static constexpr int kFirstName = 5;

  static void take(int warpgroup) { sync_named(kFirstName + warpgroup, 256); }
  static void pass(int warpgroup) {
    arrive_named(kFirstName + (warpgroup + 1 == kWarpgroups ? 0 : warpgroup + 1), 256);
  }
};

// Something that two consumer warpgroups each announce, and each await of the other and of their
// own warps. It takes the named barriers kName and kName + 1.
template <int kName>
struct Handshake {
  static void announce(int warpgroup) { arrive_named(kName + 1 - warpgroup, 256); }
  static void await(int warpgroup) { sync_named(kName + warpgroup, 256); }
};

// Initialises `Shared`, then calls `produce(shared, warp)` in the first warpgroup and
// `consume(shared, warp)` in the others. Both count their warps from 0.
template <class Shared, class Produce, class Consume>
inline void specialize_warps(Produce produce, Consume consume) {
  static_assert(sizeof(Shared) <= kSharedBytes, "the plan underestimates shared memory");
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.init();
    fence_shared();
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    produce(shared, warp);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    if (warp >= kConsumerWarps) Rotation::pass(kWarpgroups - 1);
    consume(shared, warp - 4);
  }
}

}  // namespace jax_flash
