// Decode's steps on either side of a multiplication: scales, Hadamard rotations, SwiGLU and the sum over experts.
//
// Each kernel fetches its weights' scales before it waits for the kernel before it. Only the routing must be final by
// then, so rotate_inputs, which comes first, holds the later kernels of an expert layer back until it is.
#pragma once

#include "activations.cuh"
#include "swiglu.cuh"

// Decode adds to its products, so the whole grid clears them first.
template <Arithmetic ARITHMETIC>
DEVICE void clear_products(const Projection& projection, const Slots& slots) {
  const int count = slots.count * projection.outputs / 4;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    reinterpret_cast<uint4*>(projection.products)[i] = {};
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
    products = from.products + 4 * (first + decode_product_index(lane_group(), lane_member(), 0));
  }

  // Apart from `finish`, so that a warp can have several blocks on their way at once.
  struct Fetched {
    u32 words[4];
    Scale scale;
  };

  DEVICE Fetched fetch() const {
    const auto sum = [&](int i) { return reinterpret_cast<const u32*>(products)[decode_product_index(0, 0, i)]; };
    return {{sum(0), sum(1), sum(2), sum(3)}, *scale};
  }

  DEVICE Quad finish(const Fetched& fetched, float weight = 1) const {
    Quad quad;
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.v[i] = int(fetched.words[i] + fetched.scale.offset);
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

// From the products of gate and up to the activations of down, by a thread block. Past the last slot it only clears.
template <Arithmetic ARITHMETIC, int QUADS>
DEVICE void gate_slot(const Projection& from, float limit, const Projection& to, const Slots& slots, int slot) {
  const int expert = slot < slots.count ? slots.expert(slot) : -1;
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

template <Arithmetic ARITHMETIC, int QUADS>
__global__ void __launch_bounds__(512) rotate_swiglu(Projection from, float limit, Projection to, Slots slots) {
  let_next_kernel_start();
  gate_slot<ARITHMETIC, QUADS>(from, limit, to, slots, blockIdx.x);
}

// Adds up a row's slots in their order. A thread block has a warp for each slot, and takes one block of one row.
// A dense layer has no weights.
template <Arithmetic ARITHMETIC, int TOP_K, bool FLOAT32>
__global__ void __launch_bounds__(32 * TOP_K)
    rotate_outputs(Projection from, Slots slots, const float* weights, void* out) {
  __shared__ float4 terms[TOP_K][32];
  let_next_kernel_start();
  const u32 blocks = u32(from.outputs) / BLOCK;
  const int row = blockIdx.x / blocks, block = blockIdx.x % blocks;
  const int slot = row * TOP_K + warp(), expert = slots.expert(slot);
  const float weight = weights ? weights[slot] : 1.0f;
  const int part = TOP_K > 1 ? 0 : from.part_of_block[block];
  const OutputBlock<ARITHMETIC> source(from, slots, slot, max(expert, 0), part, block);

  wait_for_previous_kernel();
  Quad sum = expert >= 0 ? source.finish(source.fetch(), weight) : Quad{};
  if constexpr (TOP_K > 1) {
    terms[warp()][lane()] = {sum.v[0], sum.v[1], sum.v[2], sum.v[3]};
    __syncthreads();
    if (warp()) return;
    sum = {};
#pragma unroll
    for (const auto& of_slot : terms) {
      const float4 term = of_slot[lane()];
      sum = {sum.v[0] + term.x, sum.v[1] + term.y, sum.v[2] + term.z, sum.v[3] + term.w};
    }
  }
  const u64 pair = (u64(row) * from.outputs + quad_channel(block)) / 2;
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    if constexpr (FLOAT32) static_cast<float2*>(out)[pair + 4 * j] = {sum.v[2 * j], sum.v[2 * j + 1]};
    else static_cast<u32*>(out)[pair + 4 * j] = to_bf16x2(sum.v[2 * j], sum.v[2 * j + 1]);
  }
}
