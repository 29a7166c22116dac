// Multiplies a few rows by packed weights, reading each byte of them once.
//
// Teams of warps add what they find to the products as integers. So the result is the same however the work was shared
// out, and whatever else is in the batch.
#pragma once

#include "jobs.cuh"
#include "ring.cuh"
#include "sums.cuh"

// A team's warps take RUNS runs each of every tile in its panels. A stage of the ring has a panel for each team, with
// the lines of activations that it is multiplied by.
template <int HALF_BITS, Codebook CODEBOOK, int RUNS, int MAX_TILES, int STAGES, int TEAMS>
struct Decoder {
  using Columns = decltype(no_columns<CODEBOOK>());
  using Weights = Stream<HALF_BITS, CODEBOOK, RUNS>;
  static constexpr int TEAM_WARPS = RUNS_PER_TILE / RUNS, MAX_ROWS = MAX_TILES * Columns::ROWS;
  static constexpr int PANEL_BYTES = panel_bytes(HALF_BITS), TEAM_BYTES = PANEL_BYTES + MAX_ROWS * LINE_BYTES;
  // Most experts get a row or two even in a large batch, so the kernel for two tiles also has a loop for one.
  static constexpr int LIGHT_TILES = MAX_TILES == 2 ? 1 : MAX_TILES;
  using Plan = Jobs<MAX_ROWS, LIGHT_TILES * Columns::ROWS>;
  using Stages = Ring<STAGES, TEAMS * TEAM_BYTES>;

  const Projection& projection;
  const Trellis& trellis;
  const Slots& slots;
  const Plan& jobs;

  DEVICE Stretch stretch_of(int team) const {
    return Stretch::of<TEAMS>(team, jobs, trellis.blocks, projection.steps());
  }

  // Where the next panel of a stretch lies, and its lines. Within a block of outputs they only move on by a stride.
  struct Feed {
    Stretch at;
    Job job;
    const u8 *panel, *lines;
  };

  DEVICE Feed feed_of(const Stretch& at) const {
    if (at.length == 0) return {at};
    const Job job = jobs.list[at.job];
    const u32 panel = (job.matrix * trellis.blocks + at.block) * projection.steps() + at.step;
    const int part = projection.part_of_block[trellis.first_block + at.block];
    return {at, job, trellis.panels + u64(panel) * PANEL_BYTES, projection.line(slots, part, at.step, 0)};
  }

  DEVICE void advance(Feed& feed) const {
    feed.panel += PANEL_BYTES, feed.lines += u32(slots.count * LINE_BYTES);
    feed.at.advance(1, trellis.blocks, projection.steps());
    if (feed.at.step == 0) feed = feed_of(feed.at);
  }

  // By one warp, with a lane for each team. The first lap of weights is on its way before the activations are ready.
  DEVICE void fetch(Stages ring) const {
    const u32 own = lane() * TEAM_BYTES;
    Feed feed = feed_of(stretch_of(lane())), early = feed;
    for (Stages first_lap = ring; first_lap.lap == 0 && early.at.length > 0; first_lap.advance(), advance(early)) {
      barrier_expect(first_lap.filled(), PANEL_BYTES);
      bulk_copy_once(first_lap.data() + own, early.panel, PANEL_BYTES, first_lap.filled());
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (int turn = 0; __any_sync(ALL_LANES, feed.at.length > 0); ++turn, ring.advance()) {
      ring.wait_until_freed();
      if (feed.at.length > 0) {
        barrier_expect(ring.filled(), feed.job.rows * LINE_BYTES + (turn < STAGES ? 0 : PANEL_BYTES));
        if (turn >= STAGES) bulk_copy_once(ring.data() + own, feed.panel, PANEL_BYTES, ring.filled());
        const int together = slots.ids ? 1 : feed.job.rows;  // a dense layer's rows are neighbours
#pragma unroll 1
        for (int row = 0; row < feed.job.rows; row += together) {
          const u8* line = feed.lines + u32(jobs.sorted_slots[feed.job.first + row] * LINE_BYTES);
          bulk_copy(ring.data() + own + PANEL_BYTES + row * LINE_BYTES, line, together * LINE_BYTES, ring.filled());
        }
      }
      __syncwarp();
      if (lane() == 0) barrier_arrive(ring.filled());
      if (feed.at.length > 0) advance(feed);
    }
  }

  DEVICE void multiply(Stages ring, int team, int first_run) const {
    Stretch stretch = stretch_of(team);
    stretch = {uniform(stretch.length), uniform(stretch.job), uniform(stretch.block), uniform(stretch.step)};
    wait_for_previous_kernel();
    while (stretch.length > 0) {
      const int steps = min(stretch.length, projection.steps() - stretch.step);
      if (LIGHT_TILES < MAX_TILES && stretch.job < uniform(jobs.heavy)) {
        multiply_block<MAX_TILES>(ring, team, first_run, stretch, steps);
      } else {
        multiply_block<LIGHT_TILES>(ring, team, first_run, stretch, steps);
      }
      stretch.advance(steps, trellis.blocks, projection.steps());
    }
  }

  // Rows past the job's last are stale memory. They reach only columns that nobody reads.
  template <int TILES>
  DEVICE void multiply_block(Stages& ring, int team, int first_run, const Stretch& at, int steps) const {
    const typename Weights::Place place(team * TEAM_BYTES, first_run);
    u32 lines[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const Job& job = jobs.list[at.job];
      const int row = tile * Columns::ROWS + Columns::row();
      const int slot = jobs.sorted_slots[job.first + min(row, job.rows - 1)];
      lines[tile] = team * TEAM_BYTES + PANEL_BYTES + row * LINE_BYTES + Columns::offset(slot);
    }
    auto sums = zero_sums<CODEBOOK, RUNS, TILES>();
#pragma unroll 1
    while (steps--) {
      const u32 stage = ring.read();
      Columns columns[TILES];
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) columns[tile].load(stage, lines[tile]);
      const Weights weights(stage, place);
      ring.release();
      sums.add(weights, columns);
    }
    add_to_products<TILES>(sums, first_run, at);
  }

  template <int TILES, class Sums>
  DEVICE void add_to_products(const Sums& sums, int first_run, const Stretch& at) const {
    constexpr int ROWS_PER_LANE = Columns::ROWS / 4;
    const Job job = jobs.list[at.job];
    const int first = BLOCK * (trellis.first_block + at.block) + decode_product_index(lane_group(), first_run / 2, 0);
#pragma unroll
    for (int n = 0; n < TILES * ROWS_PER_LANE; ++n) {
      const int tile = n / ROWS_PER_LANE, column = n % ROWS_PER_LANE;
      const int row = tile * Columns::ROWS + lane_member() * ROWS_PER_LANE + column;
      if (row >= job.rows) continue;
      int* products = reinterpret_cast<int*>(projection.products) +
                      (jobs.sorted_slots[job.first + row] * projection.outputs + first);
#pragma unroll
      for (int i = 0; i < 2 * RUNS; ++i) {
        const int run = i / 2, upper = i % 2;
        add_to_global(products + decode_product_index(0, run / 2, run % 2 + 2 * upper),
                      sums.total(run, upper, tile, column));
      }
    }
  }
};

// The teams' warps multiply, and one more warp fetches.
template <int HALF_BITS, Codebook CODEBOOK, int RUNS, int MAX_TILES, int STAGES, int TEAMS, int REGISTERS>
__global__ void __maxnreg__(REGISTERS)
    decode(const __grid_constant__ Projection projection, const __grid_constant__ Trellis trellis,
           const __grid_constant__ Slots slots) {
  using Self = Decoder<HALF_BITS, CODEBOOK, RUNS, MAX_TILES, STAGES, TEAMS>;
  __shared__ typename Self::Plan jobs;
  const typename Self::Stages ring(1, TEAMS * Self::TEAM_WARPS);
  jobs.plan(slots, trellis);
  const Self decoder = {projection, trellis, slots, jobs};
  const int team = warp() / Self::TEAM_WARPS;
  if (team == TEAMS) decoder.fetch(ring);
  else decoder.multiply(ring, team, warp() % Self::TEAM_WARPS * RUNS);
}
