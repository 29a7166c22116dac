// A ring of stages in dynamic shared memory, filled by the copy engine. Each warp walks it with a Ring of its own.
#pragma once

#include "layout.cuh"

// A multiprocessor of sm_12x holds fewer rings than one of sm_90, so its thread blocks need not be as sparing with
// registers.
constexpr bool SMALL_SHARED_MEMORY = __CUDA_ARCH__ >= 1200;

template <int STAGES, int STAGE_BYTES>
struct Ring {
  u32 memory;  // the stages, then a "filled" and a "freed" barrier for each
  int stage = 0, lap = 0;

  // By every thread, before a __syncthreads.
  DEVICE Ring(int writers, int reading_warps) : memory(uniform(shared_address(dynamic_shared()))) {
    if (threadIdx.x < STAGES) {
      barrier_init(filled() + 16 * threadIdx.x, writers);
      barrier_init(freed() + 16 * threadIdx.x, 32 * reading_warps);
      fence_for_copy_engine();
    }
  }

  DEVICE u32 data() const { return memory + stage * STAGE_BYTES; }
  DEVICE u32 filled() const { return memory + STAGES * STAGE_BYTES + 16 * stage; }
  DEVICE u32 freed() const { return filled() + 8; }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }

  DEVICE void wait_until_freed() const { barrier_wait(freed(), lap ^ 1); }

  DEVICE u32 read() const {
    barrier_wait(filled(), lap);
    return data();
  }

  // Every lane arrives. One could stand for its warp, but compute-sanitizer cannot follow that.
  DEVICE void release() {
    fence_for_copy_engine();  // or the refill could overtake this warp's loads from the stage
    barrier_arrive(freed());
    advance();
  }
};
