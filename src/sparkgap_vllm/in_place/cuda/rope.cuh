// RoPE on the end of each of attention's heads, which is an eighth of it. vLLM's kernels copy the whole head.
#pragma once

#include "layout.cuh"

// A thread block for each row. Sizes count chunks of eight BF16 values. A row of `cos_sin` has a position's cosines,
// and then its sines.
__global__ void __launch_bounds__(256)
    rope_in_place(uint4* heads, const long long* positions, const float4* cos_sin, int row_chunks, int count,
                  int head_chunks, int chunks, float sign) {
  wait_for_previous_kernel();
  cos_sin += positions[blockIdx.x] * 2 * chunks;
  for (int n = threadIdx.x; n < count * chunks; n += blockDim.x) {
    uint4* own = heads + u64(blockIdx.x) * row_chunks + (n / chunks + 1) * head_chunks - chunks + n % chunks;
    const float4 cosines = cos_sin[n % chunks], sines = cos_sin[chunks + n % chunks];
    uint4 pairs = *own;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = from_bf16x2((&pairs.x)[i]);
      const float cosine = (&cosines.x)[i], sine = sign * (&sines.x)[i];
      (&pairs.x)[i] = to_bf16x2(pair.x * cosine - pair.y * sine, pair.y * cosine + pair.x * sine);
    }
    *own = pairs;
  }
}
