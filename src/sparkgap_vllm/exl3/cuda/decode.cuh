// Multiplies a few rows by packed weights, reading each byte of them once.
//
// Teams of warps add what they find to the products as integers. So the result is the same however the work was shared
// out, and whatever else is in the batch.
#pragma once

#include "jobs.cuh"
#include "ring.cuh"
#include "sums.cuh"

// A team's warps take RUNS runs each of every tile in its panels. A stage of the ring has a panel for each team.
template <int HALF_BITS, Codebook CODEBOOK, int RUNS, int MAX_TILES, int STAGES, int TEAMS>
struct Decoder {
  using Columns = decltype(no_columns<CODEBOOK>());
  using Weights = Stream<HALF_BITS, CODEBOOK, RUNS>;
  static constexpr int TEAM_WARPS = RUNS_PER_TILE / RUNS, MAX_ROWS = MAX_TILES * Columns::ROWS;
  // Warps load a few rows' activations for themselves. Many rows, which only a dense layer has, come with the panel.
  static constexpr bool LINES_IN_RING = MAX_TILES > 2;
  static constexpr int PANEL_BYTES = panel_bytes(HALF_BITS);
  static constexpr int TEAM_BYTES = PANEL_BYTES + (LINES_IN_RING ? MAX_ROWS * LINE_BYTES : 0);
  // Most experts get a row or two even in a large batch, so the kernel for two tiles also has a loop for one.
  static constexpr int LIGHT_TILES = MAX_TILES == 2 ? 1 : MAX_TILES;
  using Plan = Jobs<MAX_ROWS, LIGHT_TILES * Columns::ROWS>;
  using Stages = Ring<STAGES, TEAMS * TEAM_BYTES>;

  const Projection& projection;
  const Trellis& trellis;
  const Slots& slots;
  const Plan& jobs;
  // The kernel before is a multiplication too. It let this one start only when the activations of both were final.
  bool at_once;

  DEVICE Stretch stretch_of(int team) const {
    return Stretch::of<TEAMS>(team, jobs, trellis.blocks, projection.steps());
  }
  DEVICE int part_of(int block) const { return projection.part_of_block[trellis.first_block + block]; }

  // By one warp, with a lane for each team. The first lap of weights is on its way before the activations are ready.
  DEVICE void fetch(const Stages& ring) const {
    Stretch panels = stretch_of(lane()), lines = panels;
    Stages panel_ring = ring, line_ring = ring;
    if constexpr (LINES_IN_RING) {
      for (int stage = 0; stage < STAGES; ++stage) fetch_panels(panel_ring, panels);
      int part = part_of(lines.block);
      if (!at_once) wait_for_previous_kernel();
      for (int stage = 0; stage < STAGES; ++stage) fetch_lines(line_ring, lines, part);
      while (fetch_panels(panel_ring, panels)) fetch_lines(line_ring, lines, part);
    } else {
      while (fetch_panels(panel_ring, panels)) continue;
    }
    if (at_once) wait_for_previous_kernel();  // so that the next kernel's wait covers that one too
  }

  // False when no team has any left.
  DEVICE bool fetch_panels(Stages& ring, Stretch& at) const {
    const int teams = __popc(__ballot_sync(ALL_LANES, at.length > 0));
    if (teams == 0) return false;
    ring.wait_until_freed();
    if (lane() == 0) barrier_arrive_expecting(ring.filled(), teams * PANEL_BYTES);
    __syncwarp();
    if (at.length > 0) {
      const u32 panel = (jobs.list[at.job].matrix * trellis.blocks + at.block) * projection.steps() + at.step;
      bulk_copy_once(ring.data() + lane() * TEAM_BYTES, trellis.panels + u64(panel) * PANEL_BYTES, PANEL_BYTES,
                     ring.filled());
      at.advance(1, trellis.blocks, projection.steps());
    }
    ring.advance();
    return true;
  }

  // Into a stage that fetch_panels has seen to be free.
  DEVICE void fetch_lines(Stages& ring, Stretch& at, int& part) const {
    const Job job = at.length > 0 ? jobs.list[at.job] : Job{};
    const int bytes = job.rows * LINE_BYTES, total = __reduce_add_sync(ALL_LANES, bytes);
    if (total == 0) return;
    if (lane() == 0) barrier_arrive_expecting(ring.filled(), total);
    __syncwarp();
    if (bytes) {
      const u8* lines = projection.line(slots, part, at.step, job.first);
      bulk_copy(ring.data() + lane() * TEAM_BYTES + PANEL_BYTES, lines, bytes, ring.filled());
      at.advance(1, trellis.blocks, projection.steps());
      if (at.step == 0) part = part_of(at.block);
    }
    ring.advance();
  }

  DEVICE void multiply(Stages ring, int team, int first_run) const {
    const typename Weights::Place place(team * TEAM_BYTES, first_run);
    Stretch at = stretch_of(team);
    at = {uniform(at.length), uniform(at.job), uniform(at.block), uniform(at.step)};
    int part = part_of(at.block);
    if (!at_once) wait_for_previous_kernel();
    let_next_kernel_start();
    while (at.length > 0) {
      const int steps = min(at.length, projection.steps() - at.step);
      const int next_part = part_of(at.block + 1 < trellis.blocks ? at.block + 1 : 0);
      if constexpr (LINES_IN_RING) {
        add_to_products<MAX_TILES>(sums_of_many_rows(ring, place, team, at, steps), first_run, at);
      } else if (LIGHT_TILES < MAX_TILES && at.job < uniform(jobs.heavy)) {
        add_to_products<MAX_TILES>(sums_of_few_rows<MAX_TILES>(ring, place, part, at, steps), first_run, at);
      } else {
        add_to_products<LIGHT_TILES>(sums_of_few_rows<LIGHT_TILES>(ring, place, part, at, steps), first_run, at);
      }
      at.advance(steps, trellis.blocks, projection.steps());
      part = next_part;
    }
  }

  template <int TILES>
  DEVICE auto sums_of_few_rows(Stages& ring, typename Weights::Place place, int part, const Stretch& at,
                               int steps) const {
    const Job job = jobs.list[at.job];
    const u8* lines = projection.line(slots, part, at.step, 0);
    u32 offsets[TILES];
    Columns upcoming[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const int slot = jobs.sorted_slots[job.first + min(tile * Columns::ROWS + Columns::row(), job.rows - 1)];
      offsets[tile] = slot * LINE_BYTES + Columns::offset(slot);
      upcoming[tile].load(lines, offsets[tile]);
    }
    auto sums = zero_sums<CODEBOOK, RUNS, TILES>();
#pragma unroll 1
    while (steps--) {
      if (steps) lines += u32(slots.count * LINE_BYTES);
      Columns columns[TILES];
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        columns[tile] = upcoming[tile];
        upcoming[tile].load(lines, offsets[tile]);
      }
      const Weights weights(ring.read(), place);
      ring.release();
      sums.add(weights, columns);
    }
    return sums;
  }

  // Rows past the job's last are stale memory. They reach only columns that nobody reads.
  DEVICE auto sums_of_many_rows(Stages& ring, typename Weights::Place place, int team, const Stretch& at,
                                int steps) const {
    const int row = Columns::row();
    const u32 offset =
        team * TEAM_BYTES + PANEL_BYTES + row * LINE_BYTES + Columns::offset(jobs.list[at.job].first + row);
    auto sums = zero_sums<CODEBOOK, RUNS, MAX_TILES>();
#pragma unroll 1
    while (steps--) {
      const u32 stage = ring.read();
      Columns columns[MAX_TILES];
#pragma unroll
      for (int tile = 0; tile < MAX_TILES; ++tile)
        columns[tile].load(stage + tile * Columns::ROWS * LINE_BYTES, offset);
      const Weights weights(stage, place);
      ring.release();
      sums.add(weights, columns);
    }
    return sums;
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
__global__ void __maxnreg__(SMALL_SHARED_MEMORY&& RUNS == RUNS_PER_TILE ? 168 : REGISTERS)
    decode(const __grid_constant__ Projection projection, const __grid_constant__ Trellis trellis,
           const __grid_constant__ Slots slots, int at_once) {
  using Self = Decoder<HALF_BITS, CODEBOOK, RUNS, MAX_TILES, STAGES, TEAMS>;
  __shared__ typename Self::Plan jobs;
  const typename Self::Stages ring(Self::LINES_IN_RING ? 2 : 1, TEAMS * Self::TEAM_WARPS);
  jobs.plan(slots, trellis);
  // The experts' kernels have more runs, and no register to spare for the choice. Waiting is always safe.
  const Self decoder = {projection, trellis, slots, jobs, RUNS <= 2 && at_once};
  const int team = warp() / Self::TEAM_WARPS;
  if (team == TEAMS) decoder.fetch(ring);
  else decoder.multiply(ring, team, warp() % Self::TEAM_WARPS * RUNS);
}
