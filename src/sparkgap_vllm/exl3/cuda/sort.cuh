// Groups the slots of a prefill by expert, into tiles of rows.
#pragma once

#include "layout.cuh"

constexpr int TILE_ROWS = 128;
constexpr int ROW_GRAIN = 16;  // Each multiple of this many rows has an inner loop of its own.

// Consecutive positions that have one expert.
struct RowTile {
  int expert, first, rows;
};

DEVICE int divide_up(int a, int b) { return (a + b - 1) / b; }

// Sorts the slots by expert and cuts each expert's into even tiles. One thread block, with an int of shared memory for
// each expert. The order within an expert varies from run to run, which changes no result: mma keeps rows apart.
// Tall tiles come first, so that thread blocks which take tiles in turn get equal work.
template <int THREADS>
__global__ void __launch_bounds__(THREADS) sort_slots(Slots slots, int* positions, RowTile* tiles, int* tile_count) {
  constexpr int HEIGHTS = TILE_ROWS / ROW_GRAIN;
  int* counters = reinterpret_cast<int*>(dynamic_shared());
  __shared__ int positions_taken, tiles_by_height[HEIGHTS];
  for (int expert = threadIdx.x; expert < slots.experts; expert += THREADS) counters[expert] = 0;
  if (threadIdx.x < HEIGHTS) tiles_by_height[threadIdx.x] = 0;
  if (threadIdx.x == 0) positions_taken = 0;
  const auto for_each_expert = [&](auto visit) {
    __syncthreads();
    for (int expert = threadIdx.x; expert < slots.experts; expert += THREADS) {
      const int rows = counters[expert], count = divide_up(rows, TILE_ROWS);
      if (rows) visit(expert, rows, count, divide_up(rows, count * ROW_GRAIN));
    }
    __syncthreads();
  };
  wait_for_previous_kernel();
  __syncthreads();
#pragma unroll 8
  for (int slot = threadIdx.x; slot < slots.count; slot += THREADS) {
    if (const int expert = slots.expert(slot); expert >= 0) atomicAdd(counters + expert, 1);
  }
  for_each_expert([&](int, int, int count, int grains) { atomicAdd(tiles_by_height + grains - 1, count); });
  if (threadIdx.x == 0) {
    int taller = 0;
    for (int height = HEIGHTS - 1; height >= 0; --height) {
      const int count = tiles_by_height[height];
      tiles_by_height[height] = taller, taller += count;
    }
    *tile_count = taller;
  }
  for_each_expert([&](int expert, int rows, int count, int grains) {
    const int first = counters[expert] = atomicAdd(&positions_taken, rows), each = grains * ROW_GRAIN;
    RowTile* tile = tiles + atomicAdd(tiles_by_height + grains - 1, count);
    for (int i = 0; i < count; ++i) tile[i] = {expert, first + i * each, min(each, rows - i * each)};
  });
#pragma unroll 8
  for (int slot = threadIdx.x; slot < slots.count; slot += THREADS) {
    const int expert = slots.expert(slot);
    positions[slot] = expert >= 0 ? atomicAdd(counters + expert, 1) : 0;
  }
}
