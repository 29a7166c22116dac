// How decode shares out its work. A job is up to a tile's worth of slots of one expert, which share one pass over its
// weights. The jobs' panels form one list, and each team of warps gets a stretch of it.
#pragma once

#include "layout.cuh"

constexpr int MAX_DECODE_SLOTS = 512;

struct Job {
  short matrix, first, rows;  // `first` counts in sorted_slots
};

// Every thread block works this out for itself, so that it can fetch weights before the activations exist.
// Jobs of more than LIGHT_ROWS rows are heavy, and come first.
template <int MAX_ROWS, int LIGHT_ROWS>
struct Jobs {
  Job list[MAX_DECODE_SLOTS];
  short sorted_slots[MAX_DECODE_SLOTS];
  int count, heavy;

  short matrix_of[MAX_DECODE_SLOTS];
  Job led_by[MAX_DECODE_SLOTS];

  DEVICE void plan(const Slots& slots, const Trellis& trellis) {
    if (!slots.ids) return plan_dense(slots.count);
    for (int slot = threadIdx.x; slot < slots.count; slot += blockDim.x) {
      matrix_of[slot] = max(trellis.index(slots.expert(slot)), -1);
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < slots.count; slot += blockDim.x) {
      const int matrix = matrix_of[slot];
      int lower = 0, rank = 0, peers = 0;
      for (int other = 0; other < slots.count; ++other) {
        lower += matrix_of[other] < matrix;
        peers += matrix_of[other] == matrix;
        rank += matrix_of[other] == matrix && other < slot;
      }
      sorted_slots[lower + rank] = slot;
      const bool leads = matrix >= 0 && rank % MAX_ROWS == 0;
      led_by[slot] = {short(matrix), short(lower + rank), short(leads ? min(peers - rank, MAX_ROWS) : 0)};
    }
    __syncthreads();
    if (threadIdx.x < 32) {
      const int heavy_jobs = LIGHT_ROWS < MAX_ROWS ? collect(0, slots.count, LIGHT_ROWS + 1, MAX_ROWS) : 0;
      const int all_jobs = collect(heavy_jobs, slots.count, 1, LIGHT_ROWS);
      if (lane() == 0) heavy = heavy_jobs, count = all_jobs;
    }
    __syncthreads();
  }

  // A dense layer's rows are in order already, and only its last job can be light.
  DEVICE void plan_dense(int rows) {
    for (int row = threadIdx.x; row < rows; row += blockDim.x) {
      sorted_slots[row] = row;
      if (row % MAX_ROWS == 0) list[row / MAX_ROWS] = {0, short(row), short(min(rows - row, MAX_ROWS))};
    }
    if (threadIdx.x == 0) {
      count = (rows + MAX_ROWS - 1) / MAX_ROWS;
      heavy = LIGHT_ROWS < MAX_ROWS ? (rows + MAX_ROWS - 1 - LIGHT_ROWS) / MAX_ROWS : 0;
    }
    __syncthreads();
  }

  // By one warp. Lists the jobs that have so many rows from `end` on, and returns the new end.
  DEVICE int collect(int end, int slots, int fewest_rows, int most_rows) {
    for (int slot = lane(); slot - lane() < slots; slot += 32) {
      const bool chosen = slot < slots && led_by[slot].rows >= fewest_rows && led_by[slot].rows <= most_rows;
      const u32 choices = __ballot_sync(ALL_LANES, chosen);
      if (chosen) list[end + __popc(choices & ((1u << lane()) - 1))] = led_by[slot];
      end += __popc(choices);
    }
    return end;
  }

  // The panel at which thread block `index` starts, for all of them to take equally long.
  DEVICE u32 cut(u32 index, u32 panels_per_job) const {
    constexpr u32 LIGHT_COST = 3, HEAVY_COST = 4;
    const u32 heavy_panels = heavy * panels_per_job, heavy_cost = HEAVY_COST * heavy_panels;
    const u32 total = heavy_cost + LIGHT_COST * (count - heavy) * panels_per_job;
    const u32 cost = index * (total / gridDim.x) + index * (total % gridDim.x) / gridDim.x;
    return cost < heavy_cost ? cost / HEAVY_COST : heavy_panels + (cost - heavy_cost) / LIGHT_COST;
  }
};

// The panels that a team has yet to do. Within a thread block, lengths differ by one at most.
struct Stretch {
  int length, job, block, step;

  template <int TEAMS, class Jobs>
  static DEVICE Stretch of(u32 team, const Jobs& jobs, u32 blocks, u32 steps) {
    const u32 first = jobs.cut(blockIdx.x, blocks * steps), panels = jobs.cut(blockIdx.x + 1, blocks * steps) - first;
    const u32 begin = first + team * panels / TEAMS, end = first + (team + 1) * panels / TEAMS;
    return {team < TEAMS ? int(end - begin) : 0, int(begin / steps / blocks), int(begin / steps % blocks),
            int(begin % steps)};
  }

  // No further than the end of the block.
  DEVICE void advance(int panels, int blocks, int steps) {
    length -= panels, step += panels;
    if (step < steps) return;
    step = 0;
    if (++block == blocks) block = 0, ++job;
  }
};
