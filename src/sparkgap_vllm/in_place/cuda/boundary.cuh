// The boundary between two sublayers (mHC). vLLM's kernels pass over the four residual streams once to mix them, once
// to project them and once to collapse them. Here the first pass also collapses, with the same roundings to BF16.
#pragma once

#include "layout.cuh"

constexpr int STREAMS = 4, MIXES = STREAMS * (2 + STREAMS), MIX_WARPS = 4;

DEVICE float2 plus(float2 sum, float share, float2 pair) {
  return {fmaf(share, pair.x, sum.x), fmaf(share, pair.y, sum.y)};
}

template <int FIRST, int STOP>
DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = FIRST; distance < STOP; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// A thread block for each row, which has CHUNKS chunks of eight BF16 values. `comb` is [from stream, to stream].
// The streams are updated if `updates`, and collapsed and normalized if there is a `pre`.
template <int CHUNKS>
__global__ void __launch_bounds__(32 * MIX_WARPS)
    mix_in_place(const uint4* output, uint4* streams, const float4* post, const float4* comb, const float4* pre,
                 const uint4* norm, uint4* collapsed, float epsilon, int updates) {
  __shared__ uint4 totals[CHUNKS];
  __shared__ float squares_by_warp[MIX_WARPS];
  const u64 row = blockIdx.x;
  output += row * CHUNKS, streams += row * STREAMS * CHUNKS, collapsed += row * CHUNKS;
  wait_for_previous_kernel();
  const float4 of_output = post[row], to_collapsed = pre ? pre[row] : float4{};
  float4 of_stream[STREAMS];
#pragma unroll
  for (int from = 0; from < STREAMS; ++from) of_stream[from] = comb[row * STREAMS + from];

  float squares = 0;
#pragma unroll 1
  for (int chunk = threadIdx.x; chunk < CHUNKS; chunk += 32 * MIX_WARPS) {
    uint4 added = output[chunk], own[STREAMS];
#pragma unroll
    for (int from = 0; from < STREAMS; ++from) own[from] = streams[from * CHUNKS + chunk];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      float2 before[STREAMS], total = {};
#pragma unroll
      for (int from = 0; from < STREAMS; ++from) before[from] = from_bf16x2((&own[from].x)[word]);
#pragma unroll
      for (int to = 0; to < STREAMS; ++to) {
        float2 mixed = plus({}, (&of_output.x)[to], from_bf16x2((&added.x)[word]));
#pragma unroll
        for (int from = 0; from < STREAMS; ++from) mixed = plus(mixed, (&of_stream[from].x)[to], before[from]);
        (&own[to].x)[word] = to_bf16x2(mixed.x, mixed.y);
        total = plus(total, (&to_collapsed.x)[to], from_bf16x2((&own[to].x)[word]));
      }
      total = from_bf16x2((&added.x)[word] = to_bf16x2(total.x, total.y));
      squares = fmaf(total.x, total.x, fmaf(total.y, total.y, squares));
    }
    totals[chunk] = added;
#pragma unroll
    for (int to = 0; to < STREAMS && updates; ++to) streams[to * CHUNKS + chunk] = own[to];
  }
  if (!pre) return;

  squares = sum_over_lanes<1, 32>(squares);
  if (lane() == 0) squares_by_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = sum_over_lanes<1, MIX_WARPS>(squares_by_warp[lane() % MIX_WARPS]);
  const float scale = rsqrtf(squares / (8 * CHUNKS) + epsilon);
  for (int chunk = threadIdx.x; chunk < CHUNKS; chunk += 32 * MIX_WARPS) {
    uint4 words = totals[chunk];
    const uint4 weights = __ldg(norm + chunk);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const float2 value = from_bf16x2((&words.x)[word]), weight = from_bf16x2((&weights.x)[word]);
      (&words.x)[word] = to_bf16x2(value.x * scale * weight.x, value.y * scale * weight.y);
    }
    collapsed[chunk] = words;
  }
}

struct Projected {
  const float *mixes, *squares;  // [splits, rows, MIXES], [splits, rows]
  const float *scales, *biases;  // [3], [MIXES]
  float *pre, *post, *comb;      // the results
  int splits, rows, width;
  float rms_epsilon, pre_epsilon, epsilon, post_scale;
  int iterations;
};

// A warp makes a row's next coefficients from the projection of its streams.
__global__ void __launch_bounds__(128) sinkhorn_rows(Projected at) {
  const int row = blockIdx.x * 4 + threadIdx.x / 32, place = min(lane(), MIXES - 1);
  wait_for_previous_kernel();
  if (row >= at.rows) return;
  float mix = 0, squares = 0;
  for (int split = 0; split < at.splits; ++split) {
    mix += at.mixes[(split * at.rows + row) * MIXES + place], squares += at.squares[split * at.rows + row];
  }
  mix *= rsqrtf(squares / at.width + at.rms_epsilon);
  const float logit = mix * at.scales[min(place / STREAMS, 2)] + at.biases[place], sigmoid = 1 / (1 + expf(-logit));
  if (lane() < STREAMS) at.pre[row * STREAMS + lane()] = sigmoid + at.pre_epsilon;
  else if (lane() < 2 * STREAMS) at.post[row * STREAMS + lane() - STREAMS] = sigmoid * at.post_scale;

  // A softmax over each row of the matrix, and then Sinkhorn's iteration.
  float cell = __shfl_sync(ALL_LANES, logit, 2 * STREAMS + lane() % 16), largest = cell;
  for (int distance = 1; distance < STREAMS; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
  }
  cell = expf(cell - largest);
  for (int iteration = 0; iteration < at.iterations; ++iteration) {
    const float of_row = sum_over_lanes<1, 4>(cell);
    cell = iteration ? __fdividef(cell, of_row + at.epsilon) : cell / of_row + at.epsilon;
    cell = __fdividef(cell, sum_over_lanes<4, 16>(cell) + at.epsilon);
  }
  if (lane() < 16) at.comb[row * 16 + lane()] = cell;
}
