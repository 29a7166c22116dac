// All that lies between two of a layer's multiplications, in one kernel each. As in rotate.cuh, a thread block has one
// row, fetches its weights before the wait, and any blocks past those with work only clear the products.
#pragma once

#include "rotate.cuh"
#include "streams.cuh"

DEVICE uint2 to_bf16(const Quad& quad) { return {to_bf16x2(quad.v[0], quad.v[1]), to_bf16x2(quad.v[2], quad.v[3])}; }

DEVICE void store_quad(unsigned short* row, int block, uint2 pairs) {
  u32* first = reinterpret_cast<u32*>(row + quad_channel(block));
  first[0] = pairs.x, first[4] = pairs.y;
}

// A lane's share of a row of 16-bit values.
template <int QUADS>
struct Row {
  uint2 quads[QUADS];

  DEVICE Row(const unsigned short* row, RowShare<QUADS> share) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) quads[i] = load_quad(row, share.block(i));
  }
};

template <Arithmetic ARITHMETIC, int QUADS>
DEVICE void write_scaled(const RowWriter<ARITHMETIC, QUADS>& writer, Quad (&row)[QUADS], const Row<QUADS>& suh) {
#pragma unroll
  for (int i = 0; i < QUADS; ++i) row[i] = row[i] * from_f16(suh.quads[i]);
  writer.write(row);
}

// A lane's share of some blocks of one row of a dense layer's products.
template <Arithmetic ARITHMETIC, int QUADS>
struct OutputRow {
  OutputBlock<ARITHMETIC> blocks[QUADS];

  DEVICE OutputRow(const Projection& from, const Slots& slots, int slot, int first_block, RowShare<QUADS> share) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      const int block = first_block + share.block(i);
      blocks[i] = {from, slots, slot, 0, from.part_of_block[block], block};
    }
  }

  DEVICE void read(Quad (&row)[QUADS]) const {
    typename OutputBlock<ARITHMETIC>::Fetched fetched[QUADS];
#pragma unroll
    for (int i = 0; i < QUADS; ++i) fetched[i] = blocks[i].fetch();
#pragma unroll
    for (int i = 0; i < QUADS; ++i) row[i] = blocks[i].finish(fetched[i]);
  }
};

struct Norm {
  const unsigned short* weight;  // BF16 [channels]
  unsigned short* out;           // BF16 [rows, channels]
  int channels;
  float epsilon;

  // Leaves the row as it is stored, so that all who read it see the same values.
  template <int QUADS>
  DEVICE void apply(Quad (&row)[QUADS], const Row<QUADS>& weights, int slot, bool stores) const {
    __shared__ float by_warp[32];
    const RowShare<QUADS> share(channels);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
#pragma unroll
      for (float value : row[i].v) squares = share.has(i) ? fmaf(value, value, squares) : squares;
    }
    squares = warp_sum(squares);
    if (lane() == 0) by_warp[threadIdx.x / 32] = squares;
    __syncthreads();
    const float inverse_rms = rsqrtf(warp_sum(lane() < blockDim.x / 32 ? by_warp[lane()] : 0) / channels + epsilon);
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      const uint2 rounded = to_bf16(row[i] * inverse_rms * from_bf16(weights.quads[i]));
      if (stores && share.has(i)) store_quad(out + slot * channels, share.block(i), rounded);
      row[i] = from_bf16(rounded);
    }
  }
};

// From a sublayer's input, through its norm, to its first matrices. A thread block for each part of each row.
template <Arithmetic ARITHMETIC, int QUADS>
__global__ void __launch_bounds__(512)
    normalize_inputs(const unsigned short* x, Norm norm, Projection to, Slots slots) {
  let_next_kernel_start();
  const u32 slot = blockIdx.x / to.parts, part = blockIdx.x % to.parts;
  if (slot >= slots.count) {
    wait_for_previous_kernel();
    return clear_products<ARITHMETIC>(to, slots);
  }
  const RowWriter<ARITHMETIC, QUADS> writer(to, slots, slot, part);
  const Row<QUADS> weights(norm.weight, writer.share), suh(to.suh + part * to.inputs, writer.share);

  wait_for_previous_kernel();
  const Row<QUADS> input(x + slot * to.inputs, writer.share);
  clear_products<ARITHMETIC>(to, slots);
  Quad row[QUADS];
#pragma unroll
  for (int i = 0; i < QUADS; ++i) row[i] = from_bf16(input.quads[i]);
  norm.apply(row, weights, slot, part == 0);
  write_scaled(writer, row, suh);
}

// From the products of wq_a and wkv, through their norms, to wq_b. Each row has three thread blocks: for the
// coefficients, for the query and for the key.
template <Arithmetic ARITHMETIC, int QUADS>
__global__ void __launch_bounds__(512)
    normalize_latents(Projection from, Norm query, Norm key, Sinkhorn sinkhorn, Projection to, Slots slots) {
  let_next_kernel_start();
  const u32 slot = blockIdx.x % slots.count, task = blockIdx.x / slots.count;
  if (task == 0 || task > 2) {
    if (task == 0) sinkhorn.run(slot);
    wait_for_previous_kernel();
    return clear_products<ARITHMETIC>(to, slots);
  }
  const bool is_query = task == 1;
  const Norm norm = is_query ? query : key;
  const RowShare<QUADS> share(norm.channels);
  const RowWriter<ARITHMETIC, QUADS> writer(to, slots, slot, 0);
  const OutputRow<ARITHMETIC, QUADS> source(from, slots, slot, is_query ? 0 : query.channels / BLOCK, share);
  const Row<QUADS> weights(norm.weight, share), suh(to.suh, writer.share);

  wait_for_previous_kernel();
  Quad row[QUADS];
  source.read(row);
  clear_products<ARITHMETIC>(to, slots);
  norm.apply(row, weights, slot, true);
  if (is_query) write_scaled(writer, row, suh);
}

// Attention's queries or its output. Both have the rotary embedding on the last channels of each head.
struct Heads {
  unsigned short* values;      // BF16 [rows, heads, channels]. Heads past the matrix's are padding.
  const long long* positions;  // [rows], which must be final before the kernel ahead starts
  const float* cos_sin;        // [positions, 2, rotary_channels / 2]
  int heads, channels, rotary_channels;

  DEVICE unsigned short* row(int slot) const { return values + slot * heads * channels; }
};

// The embedding's angles for a lane's two pairs of channels.
struct Turn {
  float cosines[2], sines[2];

  Turn() = default;
  DEVICE Turn(const Heads& heads, int slot, int block) {
    const float* table = heads.cos_sin + heads.positions[slot] * heads.rotary_channels;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int channel = u32(quad_channel(block) + 8 * i) % heads.channels;
      const int pair = (channel - heads.channels + heads.rotary_channels) / 2;
      cosines[i] = pair < 0 ? 1 : table[pair], sines[i] = pair < 0 ? 0 : table[heads.rotary_channels / 2 + pair];
    }
  }

  // A direction of -1 undoes the embedding.
  DEVICE Quad apply(Quad quad, float direction) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float even = quad.v[2 * i], odd = quad.v[2 * i + 1], sine = direction * sines[i];
      quad.v[2 * i] = even * cosines[i] - odd * sine, quad.v[2 * i + 1] = odd * cosines[i] + even * sine;
    }
    return quad;
  }
};

// From the products of wq_b to attention. A thread block for each head of each row, with a warp for each block.
template <Arithmetic ARITHMETIC, int QUADS>
__global__ void __launch_bounds__(512) embed_queries(Projection from, Slots slots, Heads heads) {
  static_assert(QUADS == 1);
  let_next_kernel_start();
  const u32 slot = blockIdx.x / heads.heads, block = blockIdx.x % heads.heads * (blockDim.x / 32) + warp();
  const bool is_padding = BLOCK * block >= from.outputs;
  const OutputBlock<ARITHMETIC> source(from, slots, slot, 0, 0, is_padding ? 0 : block);
  const Turn turn(heads, slot, block);

  wait_for_previous_kernel();
  store_quad(heads.row(slot), block, is_padding ? uint2{} : to_bf16(turn.apply(source.finish(source.fetch()), 1)));
}

// From attention's output, with the embedding undone, to wo_a. A thread block for each part of each row.
template <Arithmetic ARITHMETIC, int QUADS>
__global__ void __launch_bounds__(512) rotate_heads(Heads heads, Projection to, Slots slots) {
  let_next_kernel_start();
  const u32 slot = blockIdx.x / to.parts, part = blockIdx.x % to.parts;
  if (slot >= slots.count) {
    wait_for_previous_kernel();
    return clear_products<ARITHMETIC>(to, slots);
  }
  const RowWriter<ARITHMETIC, QUADS> writer(to, slots, slot, part);
  const Row<QUADS> suh(to.suh + part * to.inputs, writer.share);
  Turn turns[QUADS];
#pragma unroll
  for (int i = 0; i < QUADS; ++i) turns[i] = {heads, int(slot), writer.share.block(i)};

  wait_for_previous_kernel();
  const Row<QUADS> input(heads.row(slot) + part * to.inputs, writer.share);
  clear_products<ARITHMETIC>(to, slots);
  Quad row[QUADS];
#pragma unroll
  for (int i = 0; i < QUADS; ++i) row[i] = turns[i].apply(from_bf16(input.quads[i]), -1);
  write_scaled(writer, row, suh);
}

// From one layer's products to the next one's activations. A thread block for each row.
template <Arithmetic ARITHMETIC, int QUADS>
__global__ void __launch_bounds__(512) rotate_through(Projection from, Projection to, Slots slots) {
  let_next_kernel_start();
  const int slot = blockIdx.x;
  if (slot >= slots.count) {
    wait_for_previous_kernel();
    return clear_products<ARITHMETIC>(to, slots);
  }
  const RowWriter<ARITHMETIC, QUADS> writer(to, slots, slot, 0);
  const OutputRow<ARITHMETIC, QUADS> source(from, slots, slot, 0, writer.share);
  const Row<QUADS> suh(to.suh, writer.share);

  wait_for_previous_kernel();
  Quad row[QUADS];
  source.read(row);
  clear_products<ARITHMETIC>(to, slots);
  write_scaled(writer, row, suh);
}

// The routed experts or the shared one, between their two multiplications.
struct Halfway {
  Projection from, to;
  Slots slots;
};

// SwiGLU for both. Each row has a thread block for its coefficients and one for the shared expert. Then each of the
// routed experts' slots has one.
template <Arithmetic ARITHMETIC, int QUADS>
__global__ void __launch_bounds__(512) gate_experts(Halfway routed, Halfway shared, float limit, Sinkhorn sinkhorn) {
  let_next_kernel_start();
  const int rows = shared.slots.count, index = blockIdx.x;
  if (index < rows) {
    sinkhorn.run(index);
    wait_for_previous_kernel();
    clear_products<ARITHMETIC>(routed.to, routed.slots);
    clear_products<ARITHMETIC>(shared.to, shared.slots);
  } else if (index < 2 * rows) {
    gate_slot<ARITHMETIC, QUADS>(shared.from, limit, shared.to, shared.slots, index - rows);
    clear_products<ARITHMETIC>(routed.to, routed.slots);
  } else {
    gate_slot<ARITHMETIC, QUADS>(routed.from, limit, routed.to, routed.slots, index - 2 * rows);
    clear_products<ARITHMETIC>(shared.to, shared.slots);
  }
}

// Adds up a row's routed experts in their order, and then the shared one, with a warp for each. A thread block takes
// one block of one row.
template <Arithmetic ARITHMETIC, int TOP_K>
__global__ void __launch_bounds__(32 * (TOP_K + 1))
    sum_experts(Projection routed, Slots slots, const float* weights, Projection shared, unsigned short* out) {
  __shared__ float4 terms[TOP_K + 1][32];
  let_next_kernel_start();
  const u32 blocks = u32(routed.outputs) / BLOCK;
  const int row = blockIdx.x / blocks, block = blockIdx.x % blocks;
  const bool is_shared = warp() == TOP_K;
  const int slot = is_shared ? row : row * TOP_K + warp(), expert = is_shared ? 0 : slots.expert(slot);
  const float weight = is_shared ? 1 : weights[slot];
  OutputBlock<ARITHMETIC> source;
  if (is_shared) source = {shared, slots, slot, 0, 0, block};
  else source = {routed, slots, slot, max(expert, 0), 0, block};

  wait_for_previous_kernel();
  const Quad own = expert < 0 ? Quad{} : source.finish(source.fetch(), weight);
  terms[warp()][lane()] = {own.v[0], own.v[1], own.v[2], own.v[3]};
  __syncthreads();
  if (warp() > 0) return;
  Quad sum = {};
#pragma unroll
  for (const auto& of_warp : terms) {
    const float4 term = of_warp[lane()];
    sum = {sum.v[0] + term.x, sum.v[1] + term.y, sum.v[2] + term.z, sum.v[3] + term.w};
  }
  store_quad(out + row * routed.outputs, block, to_bf16(sum));
}
