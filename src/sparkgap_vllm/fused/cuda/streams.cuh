// V4.1 keeps four residual streams (mHC). Between two sublayers, the one's output is mixed into them, they are
// collapsed into the other's input, and a projection of them gives the coefficients for the next such boundary.
#pragma once

#include "quad.cuh"

constexpr int STREAMS = 4;
constexpr int MIXES = STREAMS * (2 + STREAMS);  // the projection's outputs: pre, post and comb
constexpr int SUMS = MIXES + 1;                 // those, and the sum of the streams' squares
constexpr int SLICE = 64, ROW_GROUP = 8;        // the channels and rows of one thread block

struct Coefficients {
  float* pre;   // [rows, stream]
  float* post;  // [rows, stream]
  float* comb;  // [rows, from stream, to stream]
};

DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// Eight neighbouring BF16 values.
struct Octet {
  u32 pairs[4];

  static DEVICE Octet at(const unsigned short* address) {
    const uint4 words = *reinterpret_cast<const uint4*>(address);
    return {words.x, words.y, words.z, words.w};
  }
  DEVICE void store(unsigned short* address) const {
    *reinterpret_cast<uint4*>(address) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
  DEVICE float operator[](int i) const { return i % 2 ? from_bf16x2(pairs[i / 2]).y : from_bf16x2(pairs[i / 2]).x; }
};

template <int TERMS>
DEVICE Octet weighted_sum(const Octet (&terms)[TERMS], const float (&weights)[TERMS]) {
  Octet sum;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float low = 0, high = 0;
#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
      low = fmaf(weights[term], terms[term][2 * i], low), high = fmaf(weights[term], terms[term][2 * i + 1], high);
    }
    sum.pairs[i] = to_bf16x2(low, high);
  }
  return sum;
}

// An F32 weight goes to the tensor cores as two BF16 terms, which keep 16 of its bits. TF32 would keep 11.
DEVICE void split(float first, float second, u32& high, u32& low) {
  high = to_bf16x2(first, second);
  low = to_bf16x2(first - from_bf16x2(high).x, second - from_bf16x2(high).y);
}

DEVICE void mma_bf16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

struct Boundary {
  const unsigned short* output;   // [rows, hidden], of the sublayer before
  const unsigned short* streams;  // [rows, STREAMS, hidden]
  Coefficients coefficients;      // without `pre`, the collapse takes the first stream
  const float* projection;        // [MIXES, STREAMS, hidden]
  unsigned short* mixed;          // as `streams`
  unsigned short* collapsed;      // [rows, hidden]
  unsigned short* mean;           // the same, of the mixed streams; null if nobody wants it
  float* sums;                    // [rows, hidden / SLICE, SUMS]
  int rows, hidden;
};

// A warp has 32 channels of one stream, and a lane eight of them in one row. The projection is fetched before the wait.
// Without HAS_OUTPUT the streams stay as they are.
template <bool HAS_OUTPUT>
__global__ void __launch_bounds__(STREAMS* SLICE) mix_streams(const __grid_constant__ Boundary at) {
  constexpr int WARPS = STREAMS * SLICE / 32, TILES = MIXES / 8;
  __shared__ Octet mixed[WARPS][32];
  __shared__ float sums[WARPS][ROW_GROUP][SUMS];
  let_next_kernel_start();
  const u32 slices = u32(at.hidden) / SLICE, slice = blockIdx.x % slices, first_row = blockIdx.x / slices * ROW_GROUP;
  const int own_warp = warp(), stream = own_warp % STREAMS;
  const int channel = SLICE * slice + 32 * (own_warp / STREAMS) + 8 * lane_member();
  const bool has_row = first_row + lane_group() < at.rows;
  const int row = has_row ? first_row + lane_group() : first_row;

  // An mma's upper eight rows are the high terms of eight outputs, and its lower eight their low terms.
  u32 weights[TILES][2][4];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    const float* first = at.projection + ((8 * tile + lane_group()) * STREAMS + stream) * at.hidden + channel;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 four = reinterpret_cast<const float4*>(first)[half];
      split(four.x, four.y, weights[tile][half][0], weights[tile][half][1]);
      split(four.z, four.w, weights[tile][half][2], weights[tile][half][3]);
    }
  }

  wait_for_previous_kernel();
  const auto [pre, post, comb] = at.coefficients;
  const int in_streams = row * STREAMS * at.hidden + channel, in_row = row * at.hidden + channel;
  const float4 collapse = pre ? reinterpret_cast<const float4*>(pre)[row] : float4{1, 0, 0, 0};
  Octet own;
  if constexpr (HAS_OUTPUT) {
    Octet terms[1 + STREAMS] = {Octet::at(at.output + in_row)};
    float shares[1 + STREAMS] = {post[row * STREAMS + stream]};
#pragma unroll
    for (int from = 0; from < STREAMS; ++from) {
      terms[1 + from] = Octet::at(at.streams + in_streams + from * at.hidden);
      shares[1 + from] = comb[(row * STREAMS + from) * STREAMS + stream];
    }
    own = weighted_sum(terms, shares);
    if (has_row) own.store(at.mixed + in_streams + stream * at.hidden);
  } else {
    own = Octet::at(at.streams + in_streams + stream * at.hidden);
  }
  mixed[own_warp][lane()] = own;

#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    float products[4] = {};
    mma_bf16(products, weights[tile][0], own.pairs[0], own.pairs[1]);
    mma_bf16(products, weights[tile][1], own.pairs[2], own.pairs[3]);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      sums[own_warp][2 * lane_member() + i][8 * tile + lane_group()] = products[i] + products[2 + i];
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) squares = fmaf(own[i], own[i], squares);
  squares += __shfl_xor_sync(ALL_LANES, squares, 1);
  squares += __shfl_xor_sync(ALL_LANES, squares, 2);
  if (lane_member() == 0) sums[own_warp][lane_group()][MIXES] = squares;
  __syncthreads();

  if (has_row && (stream == 0 || (stream == 1 && at.mean))) {
    const auto* all = mixed + (own_warp - stream);
    const Octet terms[STREAMS] = {all[0][lane()], all[1][lane()], all[2][lane()], all[3][lane()]};
    if (stream == 0) weighted_sum(terms, {collapse.x, collapse.y, collapse.z, collapse.w}).store(at.collapsed + in_row);
    else weighted_sum(terms, {0.25f, 0.25f, 0.25f, 0.25f}).store(at.mean + in_row);
  }
  static_assert(WARPS == ROW_GROUP);
  if (first_row + own_warp < at.rows && lane() < SUMS) {
    float total = 0;
#pragma unroll
    for (const auto& of_warp : sums) total += of_warp[own_warp][lane()];
    at.sums[((first_row + own_warp) * slices + slice) * SUMS + lane()] = total;
  }
}

// From the sums of mix_streams to the coefficients. Sinkhorn's 40 steps are slow and nothing needs them before the next
// boundary, so they are extra thread blocks of a later kernel, and run while that one waits for a multiplication.
struct Sinkhorn {
  const float* sums;
  const float* scales;  // of pre, post and comb
  const float* biases;  // [MIXES]
  Coefficients out;
  int hidden, iterations;
  float rms_epsilon, epsilon, post_scale;

  // By a whole thread block. The kernel before must be a multiplication, which holds this one back until the sums are
  // in.
  DEVICE void run(int row) const {
    __shared__ float by_warp[32][SUMS];
    const int slices = u32(hidden) / SLICE, own_warp = warp(), warps = blockDim.x / 32, own = min(lane(), MIXES);
    const float scale = scales[min(lane() / STREAMS, 2)], bias = biases[min(lane(), MIXES - 1)];
    constexpr int AT_ONCE = 12;
    float total = 0;
    for (int first = own_warp; first < slices; first += AT_ONCE * warps) {
      float terms[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const int slice = first + i * warps;
        terms[i] = slice < slices ? __ldcg(sums + (row * slices + slice) * SUMS + own) : 0;
      }
#pragma unroll
      for (float term : terms) total += term;
    }
    if (lane() < SUMS) by_warp[own_warp][lane()] = total;
    __syncthreads();
    if (own_warp > 0) return;
    for (int other = 1; other < warps; ++other) total += by_warp[other][own];

    const float inverse_rms = rsqrtf(__shfl_sync(ALL_LANES, total, MIXES) / (STREAMS * hidden) + rms_epsilon);
    const float mix = fmaf(total * inverse_rms, scale, bias), gate = __fdividef(1, 1 + expf(-mix));
    const float comb = balanced(__shfl_sync(ALL_LANES, mix, 2 * STREAMS + lane() % 16));
    wait_for_previous_kernel();  // Until then the results' memory may be another kernel's.
    if (lane() < STREAMS) out.pre[row * STREAMS + lane()] = gate + epsilon;
    else if (lane() < 2 * STREAMS) out.post[row * STREAMS + lane() - STREAMS] = gate * post_scale;
    if (lane() < 16) out.comb[row * 16 + lane()] = comb;
  }

  // Sixteen lanes hold a matrix of 4 by 4. Its rows and columns come to add up to about one.
  DEVICE float balanced(float value) const {
    constexpr int IN_ROW = 1, IN_COLUMN = STREAMS;
    const auto other = [&](int distance) { return __shfl_xor_sync(ALL_LANES, value, distance); };
    const auto sum = [&](int step) { return (value + other(step)) + (other(2 * step) + other(3 * step)); };
    value = expf(value - fmaxf(fmaxf(value, other(1)), fmaxf(other(2), other(3))));
    value = __fdividef(value, sum(IN_ROW)) + epsilon;
    value = __fdividef(value, sum(IN_COLUMN) + epsilon);
    for (int iteration = 1; iteration < iterations; ++iteration) {
      value = __fdividef(value, sum(IN_ROW) + epsilon);
      value = __fdividef(value, sum(IN_COLUMN) + epsilon);
    }
    return value;
  }
};
