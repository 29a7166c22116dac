// A warp's view of one block of 128 channels, four to a lane, and the Hadamard rotation on it.
#pragma once

#include "layout.cuh"

struct Quad {
  float v[4];

  DEVICE Quad operator*(const Quad& other) const {
    return {v[0] * other.v[0], v[1] * other.v[1], v[2] * other.v[2], v[3] * other.v[3]};
  }
  DEVICE Quad operator*(float factor) const { return *this * Quad{factor, factor, factor, factor}; }
};

DEVICE int quad_channel(int block) { return BLOCK * block + 16 * lane_group() + 2 * lane_member(); }

DEVICE uint2 load_quad(const unsigned short* row, int block) {
  const u32* pairs = reinterpret_cast<const u32*>(row + quad_channel(block));
  return {pairs[0], pairs[4]};
}

DEVICE Quad from_f16(uint2 pairs) {
  const float2 first = from_f16x2(pairs.x), second = from_f16x2(pairs.y);
  return {first.x, first.y, second.x, second.y};
}

DEVICE uint2 to_f16(const Quad& quad) { return {to_f16x2(quad.v[0], quad.v[1]), to_f16x2(quad.v[2], quad.v[3])}; }

DEVICE Quad from_bf16(uint2 pairs) {
  return {__uint_as_float(pairs.x << 16), __uint_as_float(pairs.x & 0xFFFF0000), __uint_as_float(pairs.y << 16),
          __uint_as_float(pairs.y & 0xFFFF0000)};
}

// A warp's 128 values times the Sylvester matrix of ones. Tensor cores would be quicker, but rounding to F16 on the
// way doubles a layer's error.
DEVICE Quad hadamard(Quad q) {
  const float a = q.v[0] + q.v[1], b = q.v[0] - q.v[1], c = q.v[2] + q.v[3], d = q.v[2] - q.v[3];
  q = {a + c, b + d, a - c, b - d};
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float sign = lane() & distance ? -1.0f : 1.0f;
#pragma unroll
    for (float& value : q.v) value = fmaf(sign, value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return q;
}
