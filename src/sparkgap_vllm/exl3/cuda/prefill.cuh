// Multiplies many rows by packed weights. A warp decodes its weights into registers once for a whole tile of rows.
//
// One warp finds the thread block's jobs and fills the ring. A stage has a panel for each block of the job's span, and
// the tile's lines of activations.
#pragma once

#include "ring.cuh"
#include "sort.cuh"
#include "trellis.cuh"

constexpr int SPAN_BLOCKS = 2, PREFILL_RUNS = 2, BLOCK_WARPS = RUNS_PER_TILE / PREFILL_RUNS;
constexpr int MULTIPLYING_WARPS = SPAN_BLOCKS * BLOCK_WARPS;

// Consecutive blocks of outputs that belong to one part, counted from the Trellis's first.
struct Span {
  int part, first, blocks;
};

struct Schedule {
  const RowTile* tiles;  // null for a dense layer, whose tiles all have `tile_rows` rows
  const int* tile_count;
  const Span* spans;
  int span_count, tile_rows;
};

// A row tile times a span. It comes with its first stage. `rows` is zero past the last.
struct Job {
  int first_row, rows, first_block, blocks;
};

template <int HALF_BITS, Codebook CODEBOOK, int STAGES>
struct PrefillWarp {
  static constexpr int PANEL_BYTES = panel_bytes(HALF_BITS), LINES_OFFSET = SPAN_BLOCKS * PANEL_BYTES;
  static constexpr int RUNS = PREFILL_RUNS;
  using Weights = Stream<HALF_BITS, CODEBOOK, RUNS>;
  using Stages = Ring<STAGES, LINES_OFFSET + TILE_ROWS * LINE_BYTES>;

  const Projection& projection;
  const Slots& slots;
  Stages ring;
  Job* job_of_stage;
  int index;

  // Thread blocks take the jobs in turn. Each lane looks up one of the next 32, which hides that latency.
  DEVICE void fetch_all(const Trellis& trellis, const Schedule& schedule) {
    const int tiles = schedule.tiles ? *schedule.tile_count : divide_up(slots.count, schedule.tile_rows);
    const int jobs = tiles * schedule.span_count;
    for (int first = blockIdx.x; first < jobs; first += 32 * gridDim.x) {
      RowTile tile = {-1};
      Span span = {};
      if (const u32 number = first + lane() * gridDim.x; number < jobs) {
        const int tile_index = number / schedule.span_count, row = tile_index * schedule.tile_rows;
        tile =
            schedule.tiles ? schedule.tiles[tile_index] : RowTile{0, row, min(schedule.tile_rows, slots.count - row)};
        span = schedule.spans[number % schedule.span_count];
      }
      const int matrix = trellis.index(tile.expert), block = matrix * trellis.blocks + span.first;
      for (u32 left = __ballot_sync(ALL_LANES, matrix >= 0); left; left &= left - 1) {
        const auto own = [&](int value) { return __shfl_sync(ALL_LANES, value, __ffs(left) - 1); };
        const Job job = {own(tile.first), own(tile.rows), trellis.first_block + own(span.first), own(span.blocks)};
        const u8* panels = trellis.panels + u64(own(block)) * u32(projection.steps() * PANEL_BYTES);
        fetch(job, panels, projection.line(slots, own(span.part), 0, job.first_row));
      }
    }
    ring.wait_until_freed();
    if (elected()) job_of_stage[ring.stage] = {}, barrier_arrive_expecting(ring.filled(), 0);
  }

  DEVICE void fetch(const Job& job, const u8* panels, const u8* lines) {
#pragma unroll 1
    for (int step = 0; step < projection.steps(); ++step) {
      ring.wait_until_freed();
      if (elected()) {
        if (step == 0) job_of_stage[ring.stage] = job;
        barrier_arrive_expecting(ring.filled(), job.blocks * PANEL_BYTES + job.rows * LINE_BYTES);
        bulk_copy(ring.data() + LINES_OFFSET, lines, job.rows * LINE_BYTES, ring.filled());
#pragma unroll
        for (int block = 0; block < SPAN_BLOCKS; ++block) {
          const u8* panel = panels + u32(block * projection.steps() * PANEL_BYTES);
          if (block < job.blocks) bulk_copy(ring.data() + block * PANEL_BYTES, panel, PANEL_BYTES, ring.filled());
        }
      }
      ring.advance();
      panels += PANEL_BYTES, lines += u32(slots.count * LINE_BYTES);
    }
  }

  // A multiplying warp has a quarter of one block of the span.
  DEVICE int block_in_span() const { return index / BLOCK_WARPS; }
  DEVICE int first_run() const { return index % BLOCK_WARPS * RUNS; }

  DEVICE void multiply_all() {
    while (true) {
      ring.read();
      const Job told = job_of_stage[ring.stage];
      const Job job = {uniform(told.first_row), uniform(told.rows), uniform(told.first_block), uniform(told.blocks)};
      if (job.rows == 0) return;
      if (block_in_span() >= job.blocks) {
        for (int step = 0; step < projection.steps(); ++step) ring.read(), ring.release();
      } else if (job.rows <= 8) {
        multiply<1>(job);
      } else {
        unrolled<TILE_ROWS / ROW_GRAIN>([&]<int I>() {
          if ((job.rows - 1) / ROW_GRAIN == I) multiply<(I + 1) * ROW_GRAIN / 8>(job);
        });
      }
    }
  }

  template <int TILES>
  DEVICE void multiply(const Job& job) {
    const typename Weights::Place place(block_in_span() * PANEL_BYTES, first_run());
    const u32 first_piece = pinned(LINES_OFFSET + lane_group() * LINE_BYTES +
                                   half_piece_offset(lane_member(), 0, job.first_row + lane_group()));
    float sums[RUNS][TILES][4] = {};
#pragma unroll 1
    for (int step = 0; step < projection.steps(); ++step) {
      const u32 stage = ring.read();
      const Weights weights(stage, place);
      unrolled<2>([&]<int PIECE>() {
        u32 fragments[2][RUNS][4];
        unrolled<2 * RUNS>([&]<int N>() {
          constexpr int I = RUN * (N / 2) + 16 * PIECE + 8 * (N % 2);
          u32(&fragment)[4] = fragments[N % 2][N / 2];
          fragment[0] = weights.template pair<I>(), fragment[1] = weights.template pair<I + 4>();
          fragment[2] = weights.template pair<I + 2>(), fragment[3] = weights.template pair<I + 6>();
        });
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
          const uint4 x = load_shared_words(stage + (first_piece ^ 64 * PIECE) + tile * 8 * LINE_BYTES);
#pragma unroll
          for (int run = 0; run < RUNS; ++run) mma(sums[run][tile], fragments[0][run], x.x, x.y);
#pragma unroll
          for (int run = 0; run < RUNS; ++run) mma(sums[run][tile], fragments[1][run], x.z, x.w);
        }
      });
      ring.release();
    }
    store(sums, job);
  }

  template <int TILES>
  DEVICE void store(const float (&sums)[RUNS][TILES][4], const Job& job) const {
    const int block = job.first_block + block_in_span();
    const int first = pinned(2 * lane_member());
    auto* products = reinterpret_cast<unsigned short*>(projection.products) +
                     u64(job.first_row + first) * projection.outputs + BLOCK * block +
                     prefill_product_index(lane_group(), first_run() / 2);
#pragma unroll
    for (int n = 0; n < 2 * TILES; ++n) {
      const int tile = n / 2, column = n % 2;
      const float *even = sums[0][tile] + column, *odd = sums[1][tile] + column;
      const uint2 quad = {to_f16x2(even[0], odd[0]), to_f16x2(even[2], odd[2])};
      if (8 * tile + column < job.rows - first) *reinterpret_cast<uint2*>(products) = quad;
      products += (column ? 7 : 1) * projection.outputs;
    }
  }
};

// Registers are given out to four warps at a time. The fetching warp's four hand theirs to those that multiply.
template <int HALF_BITS, Codebook CODEBOOK, int STAGES>
__global__ void __launch_bounds__(32 * (MULTIPLYING_WARPS + 4), 1)
    prefill(const __grid_constant__ Projection projection, const __grid_constant__ Trellis trellis,
            const __grid_constant__ Slots slots, const __grid_constant__ Schedule schedule) {
  using Warp = PrefillWarp<HALF_BITS, CODEBOOK, STAGES>;
  __shared__ Job job_of_stage[STAGES];
  Warp own{projection, slots, typename Warp::Stages(1, MULTIPLYING_WARPS), job_of_stage, warp()};
  __syncthreads();
  wait_for_previous_kernel();
  if (own.index >= MULTIPLYING_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (own.index == MULTIPLYING_WARPS) own.fetch_all(trellis, schedule);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    own.multiply_all();
  }
}
