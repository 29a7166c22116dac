// Writes a matrix out in BF16, with its rotations and scales applied, for cuBLAS to multiply by.
//
// A thread block takes 128 inputs by 128 outputs. Rotating both sides is one butterfly for each of the 14 bits of a
// weight's place, in any order. They run in F16, whose rounding is small beside the final one to BF16.
#pragma once

#include "trellis.cuh"

constexpr int UNPACK_WARPS = 4;
constexpr int ROW_CHUNKS = BLOCK / 8;  // a chunk is eight inputs of one output

// Butterflies on the bits of the index from FIRST up.
template <int FIRST, int COUNT>
DEVICE void butterflies(u32 (&pairs)[COUNT]) {
#pragma unroll
  for (int bit = FIRST; bit < COUNT; bit *= 2) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i & bit) continue;
      const u32 low = pairs[i], high = pairs[i + bit];
      pairs[i] = f16x2_add(low, high), pairs[i + bit] = f16x2_subtract(low, high);
    }
  }
}

// Butterflies across the lanes, within each pair, and on the two lowest bits of the index. An mma by the Sylvester
// matrix of order 16 does four, and swaps a value's group with its member and half. The second one swaps them back.
// Each divides by four, so that no sum can overflow.
template <int COUNT>
DEVICE void butterflies_across_lanes(u32 (&pairs)[COUNT]) {
  constexpr u32 QUARTERS = 0x34003400, SIGNS = 0x80008000;
  const u32 entries = QUARTERS ^ (__popc(lane_group() / 2 & lane_member()) % 2 * SIGNS) ^ (lane_group() % 2 << 31);
  const u32 sylvester[4] = {entries, entries, entries, entries ^ SIGNS};
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (!(i & bit)) mma_in_place(sylvester, pairs[i], pairs[i + bit]);
    }
  }
}

// Odd tiles of outputs swap neighbouring chunks, which spreads a warp's writes over all banks.
DEVICE int chunk_place(int output, int chunk) { return ROW_CHUNKS * output + (chunk ^ output / 16 % 2); }

// `panels`, `svh`, `part_of_block` and `out` begin at the first block of outputs to unpack. `out` is [outputs, inputs].
template <int HALF_BITS, Codebook CODEBOOK>
__global__ void __launch_bounds__(32 * UNPACK_WARPS)
    unpack(const u32* panels, const uint4* suh, const uint4* svh, const int* part_of_block, uint4* out, u32 inputs) {
  constexpr int RUNS = RUNS_PER_TILE / UNPACK_WARPS, PANEL_WORDS = panel_bytes(HALF_BITS) / 4;
  using Weights = Stream<HALF_BITS, CODEBOOK, RUNS>;
  __shared__ uint4 chunks[BLOCK * ROW_CHUNKS];

  panels += u64(blockIdx.x) * 2 * PANEL_WORDS;
  const int first_run = RUNS * warp();
  const Weights weights[2] = {{panels, first_run}, {panels + PANEL_WORDS, first_run}};

  // In the second half a thread has one chunk of each of a tile's 16 outputs.
  const u32 block = blockIdx.x / (inputs / BLOCK), row_chunks = inputs / 8;
  const u32 chunk = threadIdx.x % ROW_CHUNKS, tile = threadIdx.x / ROW_CHUNKS;
  const u32 column = blockIdx.x % (inputs / BLOCK) * ROW_CHUNKS + chunk, first_output = BLOCK * block + 16 * tile;
  const uint4 input_scales = suh[part_of_block[block] * row_chunks + column];
  const uint4 output_scales[2] = {svh[first_output / 8], svh[first_output / 8 + 1]};

  // The index is, from the top bit down: panel, run, input / 2 % 4, output / 8 % 2, input / 8 % 2.
  u32 pairs[64];
  unrolled<64>([&]<int I>() { pairs[I] = weights[I / 32].template pair<I % 32 * 2>(); });
  butterflies_across_lanes(pairs);
  butterflies<4>(pairs);
#pragma unroll
  for (int n = 0; n < 16; ++n) {
    const u32* own = pairs + 16 * (n / 4) + n % 4;
    const int output = 16 * lane_group() + 8 * (n / 2 % 2) + first_run + n / 4 % 2;
    chunks[chunk_place(output, 8 * (n / 8) + 2 * lane_member() + n % 2)] = {own[0], own[4], own[8], own[12]};
  }
  __syncthreads();

  float2 by_input[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 scales = from_f16x2((&input_scales.x)[i]);
    by_input[i] = {scales.x * (16.0f / BLOCK), scales.y * (16.0f / BLOCK)};
  }
  wait_for_previous_kernel();  // which may still be using the memory of `out`
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const int first = 8 * (n / 2) + n % 2;
    u32 across_warps[4 * UNPACK_WARPS];
#pragma unroll
    for (int source = 0; source < UNPACK_WARPS; ++source) {
      const uint4 words = chunks[chunk_place(16 * tile + first + RUNS * source, chunk)];
#pragma unroll
      for (int i = 0; i < 4; ++i) across_warps[4 * source + i] = (&words.x)[i];
    }
    butterflies<4>(across_warps);
#pragma unroll
    for (int source = 0; source < UNPACK_WARPS; ++source) {
      const float2 scales = from_f16x2((&output_scales[n / 2].x)[source]);
      const float by_output = n % 2 ? scales.y : scales.x;
      uint4 words;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 values = from_f16x2(across_warps[4 * source + i]);
        (&words.x)[i] = to_bf16x2(values.x * by_input[i].x * by_output, values.y * by_input[i].y * by_output);
      }
      out[u64(first_output + first + RUNS * source) * row_chunks + column] = words;
    }
  }
}
