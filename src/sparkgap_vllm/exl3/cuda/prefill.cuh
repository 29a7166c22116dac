// Multiplies many rows by packed weights. A warp decodes its weights into registers once for a whole tile of rows.
#pragma once

#include "ring.cuh"
#include "sort.cuh"
#include "trellis.cuh"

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

// A warp that multiplies a quarter of one block of a span. A stage of the ring has a panel for each block and the
// tile's lines of activations; the first warps each fetch one of those. A warp set aside for that would not fit.
template <int HALF_BITS, Codebook CODEBOOK, int MAX_ROWS, int SPAN_BLOCKS, int STAGES>
struct PrefillWarp {
  static constexpr int PANEL_BYTES = panel_bytes(HALF_BITS), LINES_OFFSET = SPAN_BLOCKS * PANEL_BYTES;
  static constexpr int RUNS = 2, BLOCK_WARPS = RUNS_PER_TILE / RUNS, FETCHERS = SPAN_BLOCKS + 1,
                       ROW_GRAIN = row_grain(MAX_ROWS);
  using Weights = Stream<HALF_BITS, CODEBOOK, RUNS>;
  using Stages = Ring<STAGES, LINES_OFFSET + MAX_ROWS * LINE_BYTES>;

  // A row tile times a span. Thread blocks take them in turn; `rows` is zero past the last.
  struct Job {
    int number, matrix, first_row, rows;
    Span span;
  };

  // What this warp has yet to fetch for the job that the ring has reached.
  struct Feed {
    const u8* next;
    int job_number, steps_left, bytes;
  };

  const Projection& projection;
  const Trellis& trellis;
  const Slots& slots;
  const Schedule& schedule;
  Stages reader, writer;
  int index, job_count;
  Feed feed;

  DEVICE int block_in_span() const { return index / BLOCK_WARPS; }
  DEVICE int first_run() const { return index % BLOCK_WARPS * RUNS; }

  DEVICE void run() {
    if (index < FETCHERS) feed = feed_from(blockIdx.x);
    // One stage stays empty, so that a warp refills the stage before its own, which the others have likely left.
    for (int stage = 1; stage < STAGES; ++stage) fetch();
    for (Job job = first_job_from(blockIdx.x); job.rows; job = first_job_from(job.number + gridDim.x)) {
      if (block_in_span() >= job.span.blocks) {
        for (int step = 0; step < projection.steps(); ++step) reader.read(), reader.release(), fetch();
        continue;
      }
      unrolled<MAX_ROWS / ROW_GRAIN>([&]<int I>() {
        if ((job.rows - 1) / ROW_GRAIN == I) multiply<(I + 1) * ROW_GRAIN / 8>(job);
      });
    }
  }

  DEVICE Job first_job_from(int number) const {
    for (; number < job_count; number += gridDim.x) {
      const int tile_index = u32(number) / schedule.span_count, first = tile_index * schedule.tile_rows;
      const RowTile tile =
          schedule.tiles ? schedule.tiles[tile_index] : RowTile{0, first, min(schedule.tile_rows, slots.count - first)};
      const Span span = schedule.spans[u32(number) % schedule.span_count];
      const int matrix = uniform(trellis.index(tile.expert));
      if (matrix < 0) continue;
      return {number,
              matrix,
              uniform(tile.first),
              uniform(tile.rows),
              {uniform(span.part), uniform(span.first), uniform(span.blocks)}};
    }
    return {};
  }

  DEVICE Feed feed_from(int number) const {
    const Job job = first_job_from(number);
    const int steps = job.rows ? projection.steps() : 0;
    if (index == SPAN_BLOCKS) {
      const u8* lines = projection.line(slots, job.span.part, 0, job.first_row);
      return {lines, job.number, steps, job.rows * LINE_BYTES};
    }
    const u64 panel = u64(job.matrix * trellis.blocks + job.span.first + index) * steps;
    return {trellis.panels + panel * PANEL_BYTES, job.number, steps, index < job.span.blocks ? PANEL_BYTES : 0};
  }

  DEVICE void fetch() {
    if (feed.steps_left == 0) return;
    writer.wait_until_freed();
    if (elected()) {
      barrier_arrive_expecting(writer.filled(), feed.bytes);
      if (feed.bytes) bulk_copy(writer.data() + index * PANEL_BYTES, feed.next, feed.bytes, writer.filled());
    }
    writer.advance();
    feed.next += u32(index == SPAN_BLOCKS ? slots.count * LINE_BYTES : PANEL_BYTES);
    if (--feed.steps_left == 0) feed = feed_from(feed.job_number + gridDim.x);
  }

  template <int TILES>
  DEVICE void multiply(const Job& job) {
    const typename Weights::Place place(block_in_span() * PANEL_BYTES, first_run());
    const u32 first_piece = pinned(LINES_OFFSET + lane_group() * LINE_BYTES +
                                   half_piece_offset(lane_member(), 0, job.first_row + lane_group()));
    float sums[RUNS][TILES][4] = {};
#pragma unroll 1
    for (int step = 0; step < projection.steps(); ++step) {
      const u32 stage = reader.read();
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
      reader.release();
      fetch();
    }
    store(sums, job);
  }

  template <int TILES>
  DEVICE void store(const float (&sums)[RUNS][TILES][4], const Job& job) const {
    const int block = trellis.first_block + job.span.first + block_in_span();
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

// Low tiles leave registers for a second thread block.
template <int HALF_BITS, Codebook CODEBOOK, int MAX_ROWS, int SPAN_BLOCKS, int STAGES>
__global__ void __launch_bounds__(128 * SPAN_BLOCKS, MAX_ROWS <= 64 && !SMALL_SHARED_MEMORY ? 2 : 1)
    prefill(const __grid_constant__ Projection projection, const __grid_constant__ Trellis trellis,
            const __grid_constant__ Slots slots, const __grid_constant__ Schedule schedule) {
  using Warp = PrefillWarp<HALF_BITS, CODEBOOK, MAX_ROWS, SPAN_BLOCKS, STAGES>;
  const typename Warp::Stages ring(Warp::FETCHERS, Warp::BLOCK_WARPS * SPAN_BLOCKS);
  __syncthreads();
  wait_for_previous_kernel();
  const int tiles = schedule.tiles ? uniform(*schedule.tile_count) : divide_up(slots.count, schedule.tile_rows);
  Warp{projection, trellis, slots, schedule, ring, ring, warp(), tiles * schedule.span_count}.run();
}
