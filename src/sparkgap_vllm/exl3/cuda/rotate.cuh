// The steps on either side of a multiplication: scales, Hadamard rotations, SwiGLU and the sum over experts.
//
// Each kernel fetches its weights' scales before it waits for the kernel before it. Only the routing must be final by
// then, so rotate_inputs, which comes first, holds the later kernels of an expert layer back until it is.
#pragma once

#include "activations.cuh"

// Decode adds to its products, so the whole grid clears them first.
template <Arithmetic ARITHMETIC>
DEVICE void clear_products(const Projection& projection, const Slots& slots) {
  if constexpr (ARITHMETIC != PREFILL) {
    const int count = slots.count * projection.outputs / 4;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
      reinterpret_cast<uint4*>(projection.products)[i] = {};
    }
  }
}

// One block of a slot's outputs. Making it fetches what is known before the wait for the previous kernel.
template <Arithmetic ARITHMETIC>
struct OutputBlock {
  uint2 svh;
  const Scale* scale;
  const u8* products;

  OutputBlock() = default;
  DEVICE OutputBlock(const Projection& from, const Slots& slots, int slot, int expert, int part, int block)
      : svh(load_quad(from.svh + u64(u32(expert)) * u32(from.outputs), block)),
        scale(from.scales + slot * from.parts + part) {
    const u64 first = u64(u32(slots.position(slot))) * u32(from.outputs) + BLOCK * block;
    products = ARITHMETIC == PREFILL
                   ? from.products + 2 * (first + prefill_product_index(lane_group(), lane_member()))
                   : from.products + 4 * (first + decode_product_index(lane_group(), lane_member(), 0));
  }

  // Apart from `finish`, so that a warp can have several blocks on their way at once.
  struct Fetched {
    u32 words[ARITHMETIC == PREFILL ? 2 : 4];
    Scale scale;
  };

  DEVICE Fetched fetch() const {
    if constexpr (ARITHMETIC == PREFILL) {
      const uint2 halves = *reinterpret_cast<const uint2*>(products);
      return {{halves.x, halves.y}, *scale};
    } else {
      const auto sum = [&](int i) { return reinterpret_cast<const u32*>(products)[decode_product_index(0, 0, i)]; };
      return {{sum(0), sum(1), sum(2), sum(3)}, *scale};
    }
  }

  DEVICE Quad finish(const Fetched& fetched, float weight = 1) const {
    Quad quad;
    if constexpr (ARITHMETIC == PREFILL) {
      quad = from_f16({fetched.words[0], fetched.words[1]});
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) quad.v[i] = int(fetched.words[i] + fetched.scale.offset);
    }
    return hadamard(quad) * (from_f16(svh) * (fetched.scale.step * weight));
  }
};

// A thread block for each part of each slot; any more only clear the products. Strides count BF16 values.
template <Arithmetic ARITHMETIC, int QUADS, int PARTS>
__global__ void __launch_bounds__(512)
    rotate_inputs(const unsigned short* x, int row_stride, int part_stride, Projection to, Slots slots) {
  if (slots.ids) wait_for_previous_kernel();
  let_next_kernel_start();
  const u32 slot = blockIdx.x / PARTS, part = blockIdx.x % PARTS;
  const int expert = slot < slots.count ? slots.expert(slot) : -1;
  if (expert < 0) {
    wait_for_previous_kernel();
    return clear_products<ARITHMETIC>(to, slots);
  }
  const RowWriter<ARITHMETIC, QUADS> writer(to, slots, slot, part);
  const unsigned short* suh = to.suh + u64(expert * PARTS + part) * u32(to.inputs);
  x += u64(slot / slots.top_k) * u32(row_stride) + u64(part) * u32(part_stride);
  uint2 scales[QUADS];
#pragma unroll
  for (int i = 0; i < QUADS; ++i) scales[i] = load_quad(suh, writer.share.block(i));

  wait_for_previous_kernel();
  Quad row[QUADS];
#pragma unroll
  for (int i = 0; i < QUADS; ++i) row[i] = from_bf16(load_quad(x, writer.share.block(i)));
  clear_products<ARITHMETIC>(to, slots);
#pragma unroll
  for (int i = 0; i < QUADS; ++i) row[i] = row[i] * from_f16(scales[i]);
  writer.write(row);
}

DEVICE float swiglu(float gate, float up, float limit) {
  // Comparisons, because fminf would turn a NaN into the limit.
  gate = gate > limit ? limit : gate;
  up = fabsf(up) > limit ? copysignf(limit, up) : up;
  return __fdividef(gate, 1 + __expf(-gate)) * up;
}

// From the products of gate and up to the activations of down. A thread block for each slot, and any more as above.
template <Arithmetic ARITHMETIC, int QUADS>
__global__ void __launch_bounds__(512) rotate_swiglu(Projection from, float limit, Projection to, Slots slots) {
  let_next_kernel_start();
  const int slot = blockIdx.x, expert = slot < slots.count ? slots.expert(slot) : -1;
  if (expert < 0) {
    wait_for_previous_kernel();
    return clear_products<ARITHMETIC>(to, slots);
  }
  const RowWriter<ARITHMETIC, QUADS> writer(to, slots, slot, 0);
  OutputBlock<ARITHMETIC> gates[QUADS], ups[QUADS];
  uint2 scales[QUADS];
#pragma unroll
  for (int i = 0; i < QUADS; ++i) {
    const int block = writer.share.block(i);
    gates[i] = {from, slots, slot, expert, 0, block};
    ups[i] = {from, slots, slot, expert, 1, writer.share.blocks + block};
    scales[i] = load_quad(to.suh + u64(expert) * to.inputs, block);
  }

  wait_for_previous_kernel();
  typename OutputBlock<ARITHMETIC>::Fetched fetched[QUADS][2];
#pragma unroll
  for (int i = 0; i < QUADS; ++i) fetched[i][0] = gates[i].fetch(), fetched[i][1] = ups[i].fetch();
  clear_products<ARITHMETIC>(to, slots);
  Quad row[QUADS];
#pragma unroll
  for (int i = 0; i < QUADS; ++i) {
    const Quad gate = gates[i].finish(fetched[i][0]), up = ups[i].finish(fetched[i][1]);
#pragma unroll
    for (int j = 0; j < 4; ++j) row[i].v[j] = swiglu(gate.v[j], up.v[j], limit);
    row[i] = row[i] * from_f16(scales[i]);
  }
  writer.write(row);
}

// Adds up a row's slots in their order. A thread block has a warp for each slot, and takes QUADS blocks of one row.
// A dense layer has no weights.
template <Arithmetic ARITHMETIC, int QUADS, int TOP_K, bool FLOAT32>
__global__ void __launch_bounds__(32 * TOP_K)
    rotate_outputs(Projection from, Slots slots, const float* weights, void* out) {
  __shared__ float4 terms[QUADS][TOP_K][32];
  let_next_kernel_start();
  const u32 blocks = u32(from.outputs) / BLOCK, shares = (blocks + QUADS - 1) / QUADS;
  const int row = blockIdx.x / shares, first = blockIdx.x % shares * QUADS;
  const int slot = row * TOP_K + warp(), expert = slots.expert(slot);
  const float weight = weights ? weights[slot] : 1.0f;
  OutputBlock<ARITHMETIC> sources[QUADS];
#pragma unroll
  for (int i = 0; i < QUADS; ++i) {
    const int block = min(first + i, blocks - 1);
    sources[i] = {from, slots, slot, max(expert, 0), TOP_K > 1 ? 0 : from.part_of_block[block], block};
  }

  wait_for_previous_kernel();
  Quad quads[QUADS] = {};
  if (expert >= 0) {
    typename OutputBlock<ARITHMETIC>::Fetched fetched[QUADS];
#pragma unroll
    for (int i = 0; i < QUADS; ++i) fetched[i] = sources[i].fetch();
#pragma unroll
    for (int i = 0; i < QUADS; ++i) quads[i] = sources[i].finish(fetched[i], weight);
  }
  const auto store = [&](int i, const Quad& sum) {
    const u64 pair = (u64(row) * from.outputs + quad_channel(first + i)) / 2;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if constexpr (FLOAT32) static_cast<float2*>(out)[pair + 4 * j] = {sum.v[2 * j], sum.v[2 * j + 1]};
      else static_cast<u32*>(out)[pair + 4 * j] = to_bf16x2(sum.v[2 * j], sum.v[2 * j + 1]);
    }
  };
  if constexpr (TOP_K == 1) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      if (first + i < blocks) store(i, quads[i]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < QUADS; ++i)
      terms[i][warp()][lane()] = {quads[i].v[0], quads[i].v[1], quads[i].v[2], quads[i].v[3]};
    __syncthreads();
    for (int i = warp(); i < QUADS && first + i < blocks; i += TOP_K) {
      Quad sum = {};
#pragma unroll
      for (const auto& of_slot : terms[i]) {
        const float4 term = of_slot[lane()];
        sum = {sum.v[0] + term.x, sum.v[1] + term.y, sum.v[2] + term.z, sum.v[3] + term.w};
      }
      store(i, sum);
    }
  }
}
