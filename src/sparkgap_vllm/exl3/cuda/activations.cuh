// Puts a row into the form that decode reads: rotated, scaled to a known size, in bytes or F16.
// A whole thread block works on the row.
#pragma once

#include "quad.cuh"
#include "trellis.cuh"

// A row is dealt to the warps QUADS blocks at a time. Blocks past its end repeat the last one, and count as zeros.
template <int QUADS>
struct RowShare {
  int first, blocks;

  DEVICE RowShare(u32 channels) : first(threadIdx.x / 32 * QUADS), blocks(channels / BLOCK) {}
  DEVICE bool has(int i) const { return first + i < blocks; }
  DEVICE int block(int i) const { return min(first + i, blocks - 1); }
};

struct Magnitudes {
  float sum, peak;

  DEVICE Magnitudes over_warp() const {
    float total = sum;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
    return {total, __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(peak)))};
  }
};

template <int QUADS>
DEVICE Magnitudes row_magnitudes(const Quad (&row)[QUADS]) {
  __shared__ Magnitudes by_warp[32];
  Magnitudes own = {};
#pragma unroll
  for (const Quad& quad : row) {
#pragma unroll
    for (float value : quad.v) own = {own.sum + fabsf(value), fmaxf(own.peak, fabsf(value))};
  }
  own = own.over_warp();
  if (lane() == 0) by_warp[threadIdx.x / 32] = own;
  __syncthreads();
  return (lane() < blockDim.x / 32 ? by_warp[lane()] : Magnitudes{}).over_warp();
}

DEVICE int thread_block_sum(int value) {
  __shared__ int by_warp[32];
  value = __reduce_add_sync(ALL_LANES, value);
  if (lane() == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_add_sync(ALL_LANES, lane() < blockDim.x / 32 ? by_warp[lane()] : 0);
}

// Stores each value, rounded, as 256 * high + low in two signed bytes. Returns the sum of those integers.
DEVICE int store_bytes(u8* line, const Quad& quad) {
  u32 biased[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    biased[i] = __float_as_uint(quad.v[i] + (0x1.8p23f + 128));  // the low half is value + 128
  const u32 first = __byte_perm(biased[0], biased[1], 0x5140), second = __byte_perm(biased[2], biased[3], 0x5140);
  u8* bytes = line + 4 * lane_member();
  *reinterpret_cast<u32*>(bytes + byte_plane_offset(lane_group() % 4, 0)) =
      __byte_perm(first, second, 0x5410) ^ 0x80808080;
  *reinterpret_cast<u32*>(bytes + byte_plane_offset(lane_group() % 4, 1)) = __byte_perm(first, second, 0x7632);
  return biased[0] + biased[1] + biased[2] + biased[3] - 4 * __float_as_uint(0x1.8p23f + 128);
}

DEVICE void store_halves(u8* line, const Quad& quad, int position) {
  u8* piece = line + half_piece_offset(lane_group() % 4, lane_member() / 2, position);
  reinterpret_cast<uint2*>(piece)[lane_member() % 2] = to_f16(quad);
}

// The step in which to count a rotated row. Tying it to the sum of the magnitudes makes the relative error the same
// with and without outliers. It also rules out overflow, whatever the weights: one is at most 4, or 511 steps of mul1.
DEVICE float step_for(Magnitudes row) {
  constexpr float MAX_SUM = 4.0e6f, MAX_PEAK = 127 * 256;
  const float for_sum = row.sum * (1 / MAX_SUM), for_peak = fmaxf(row.peak * (1 / MAX_PEAK), 1e-30f);
  return for_sum <= for_peak ? for_peak : for_sum;  // in this order, so that a NaN stays one
}

// Where a lane's share of one part of one slot goes. Made before the wait for the previous kernel.
template <Arithmetic ARITHMETIC, int QUADS>
struct RowWriter {
  RowShare<QUADS> share;
  int position;
  u8* first_line;
  u32 block_stride;
  Scale* scale;

  DEVICE RowWriter(const Projection& to, const Slots& slots, int slot, int part)
      : share(to.inputs),
        position(slots.position(slot)),
        first_line(to.line(slots, part, 2 * share.first + lane_group() / 4, position)),
        block_stride(2 * slots.count * LINE_BYTES),
        scale(to.scales + slot * to.parts + part) {}

  DEVICE u8* line(int i) const { return first_line + u64(i) * block_stride; }

  // `row` is already multiplied by suh.
  DEVICE void write(Quad (&row)[QUADS]) const {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) row[i] = hadamard(share.has(i) ? row[i] : Quad{});
    const float step = step_for(row_magnitudes(row)), inverse = __fdividef(1, step);
    int sum = 0;
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      if (!share.has(i)) break;
      if constexpr (ARITHMETIC == DECODE_BYTES) sum += store_bytes(line(i), row[i] * inverse);
      else store_halves(line(i), row[i] * inverse, position);
    }
    Scale found = {step / BLOCK, 0};  // each of the two rotations leaves out a division by sqrt(128)
    if constexpr (ARITHMETIC == DECODE_HALVES) found.step /= FIXED_POINT_ONE;
    if constexpr (ARITHMETIC == DECODE_BYTES) {
      constexpr int WHOLE = MUL1_ZERO;
      sum = thread_block_sum(sum);
      found = {found.step * float(MUL1_STEP), -WHOLE * sum - __float2int_rn(float(MUL1_ZERO - WHOLE) * sum)};
    }
    if (threadIdx.x == 0) *scale = found;
  }
};
