// A lane's quarter of a block of 128 channels, and the Hadamard rotation on it. A warp holds eight blocks.
//
// Prefill has rows enough to give a lane 32 values. The rotation then needs no shuffle: one mma turns the eight tiles
// of each block, and the rest is within a lane.
#pragma once

#include "layout.cuh"

using Half = unsigned short;

// A quarter in F16 or BF16.
struct Packed {
  uint4 words[4] = {};

  DEVICE u32 pair(int n) const { return (&words[n / 4].x)[n % 4]; }

  DEVICE static Packed of_block(const Half* block) {
    const uint4* own = reinterpret_cast<const uint4*>(block) + 2 * lane_member();
    return {{own[0], own[1], own[8], own[9]}};
  }

  // Tiles 2 * member and the next, in the order of prefill_product_index.
  DEVICE static Packed of_products(const Half* block) {
    const uint4* own = reinterpret_cast<const uint4*>(block) + lane_member();
    return {{own[0], own[4], own[8], own[12]}};
  }
};

// The 16 channels of tiles `member` and `member + 4`.
struct Quarter {
  float v[2][16];

  template <class Value>
  DEVICE static Quarter of(Value value) {
    Quarter quarter;
#pragma unroll
    for (int n = 0; n < 32; ++n) quarter.v[n / 16][n % 16] = value(n / 16, n % 16);
    return quarter;
  }

  DEVICE static float f16(u32 pair, int half) { return half ? from_f16x2(pair).y : from_f16x2(pair).x; }

  DEVICE static Quarter from_f16(const Packed& packed) {
    return of([&](int tile, int i) { return f16(packed.pair(8 * tile + i / 2), i % 2); });
  }

  DEVICE static Quarter from_bf16(const Packed& packed) {
    return of([&](int tile, int i) {
      const u32 pair = packed.pair(8 * tile + i / 2);
      return __uint_as_float(i % 2 ? pair & 0xFFFF0000 : pair << 16);
    });
  }

  DEVICE Quarter operator*(const Quarter& other) const {
    return of([&](int tile, int i) { return v[tile][i] * other.v[tile][i]; });
  }

  // Times the Sylvester matrix of ones. TF32 has 11 bits, so a value goes to the tensor cores in two pieces.
  DEVICE Quarter rotated() const { return rotated<false>(lane_member(), lane_member() + 4); }

  DEVICE static Quarter rotated_products(const Packed& packed) {
    const Quarter found =
        of([&](int tile, int i) { return f16(packed.pair(i % 8 / 2 * 4 + 2 * tile + i / 8), i % 2); });
    return found.rotated<true>(2 * lane_member(), 2 * lane_member() + 1);
  }

 private:
  // The lane has these two tiles before, and the usual two afterwards.
  template <bool FITS_TF32>
  DEVICE Quarter rotated(int first_tile, int second_tile) const {
    const int column = lane_group() / 2 + 4 * (lane_group() % 2);
    const auto sign = [&](int tile) { return __float_as_uint(1) | u32(__popc(tile & column)) << 31; };
    Quarter out;
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      u32 high[4], low[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float value = v[n / 2][i + n % 2];
        high[n] = __float_as_uint(value) & (FITS_TF32 ? 0xFFFFFFFF : 0xFFFFE000);
        low[n] = __float_as_uint(value - __uint_as_float(high[n]));
      }
      float sums[4] = {};
      if constexpr (!FITS_TF32) mma_tf32(sums, low, sign(first_tile), sign(second_tile));
      mma_tf32(sums, high, sign(first_tile), sign(second_tile));
#pragma unroll
      for (int n = 0; n < 4; ++n) out.v[n % 2][i + n / 2] = sums[n];
    }
#pragma unroll
    for (int bit = 1; bit < 16; bit *= 2) {
      out = of([&](int tile, int i) {
        const float *values = out.v[tile], low = values[i & ~bit], high = values[i | bit];
        return i & bit ? low - high : low + high;
      });
    }
    return out;
  }
};
