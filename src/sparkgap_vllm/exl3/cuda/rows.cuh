// Prefill's steps on either side of a multiplication: scales, Hadamard rotations, SwiGLU and the sum over experts.
// Four lanes take a block of a row. Those without work go through the motions, since mma needs the whole warp.
#pragma once

#include "quarter.cuh"
#include "swiglu.cuh"

constexpr int rows_together(int blocks) { return blocks < 64 ? 64 / blocks : 1; }
constexpr int row_threads(int blocks) { return (4 * blocks * rows_together(blocks) + 31) / 32 * 32; }

// A lane's place in a thread block that holds whole rows of BLOCKS blocks.
template <int BLOCKS>
struct RowPlace {
  static constexpr int ROWS = rows_together(BLOCKS);
  int own_row, block, row;
  bool exists;

  DEVICE RowPlace(int number, int rows)
      : own_row(min(threadIdx.x / 4 / BLOCKS, ROWS - 1)),
        block(threadIdx.x / 4 % BLOCKS),
        row(number * ROWS + own_row),
        exists(threadIdx.x < 4 * BLOCKS * ROWS && row < rows) {}

  // Calls take turns, so that one barrier in each is enough.
  DEVICE float sum_over_row(float value, int turn) const {
    __shared__ float by_block[2][row_threads(BLOCKS) / 4];
    const auto over_block = [](float sum) {
      sum += __shfl_xor_sync(ALL_LANES, sum, 1);
      return sum + __shfl_xor_sync(ALL_LANES, sum, 2);
    };
    value = over_block(value);
    if (lane_member() == 0) by_block[turn % 2][threadIdx.x / 4] = value;
    __syncthreads();
    float sum = 0;
#pragma unroll 8
    for (int each = lane_member(); each < BLOCKS; each += 4) sum += by_block[turn % 2][own_row * BLOCKS + each];
    return over_block(sum);
  }

  // Rotates values that are already multiplied by suh, and stores them in F16. The row is counted in a step that is
  // tied to the sum of its magnitudes. That rules out overflow in the products, since a weight is at most 4.
  DEVICE void write(const Quarter& scaled, const Projection& to, const Slots& slots, int slot, int part, bool is_held,
                    int turn) const {
    const int position = is_held ? slots.position(slot) : 0;
    const Quarter rotated = scaled.rotated();
    float own[2] = {};
#pragma unroll
    for (int n = 0; n < 32; ++n) own[n % 2] += fabsf(rotated.v[n % 2][n / 2]);
    const float for_sum = sum_over_row(own[0] + own[1], turn) * (1 / 1.6e4f);
    const float step = for_sum <= 1e-30f ? 1e-30f : for_sum, inverse = __fdividef(1, step);  // A NaN stays one.
    if (!is_held) return;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float* values = rotated.v[n / 2] + 4 * (n % 2);
      const auto pair = [&](int i) { return to_f16x2(values[i] * inverse, values[i + 1] * inverse); };
      u8* piece = to.line(slots, part, 2 * block + n / 2, position) + half_piece_offset(lane_member(), n % 2, position);
      *reinterpret_cast<uint4*>(piece) = {pair(0), pair(8), pair(2), pair(10)};
    }
    // Each of the two rotations leaves out a division by sqrt(128).
    if (block == 0 && lane_member() == 0) to.scales[slot * to.parts + part] = {step / BLOCK, 0};
  }
};

// One block of a slot's outputs, or zeros.
struct SlotOutputs {
  Packed products, svh;
  float step = 0;

  DEVICE SlotOutputs(const Projection& from, const Slots& slots, int slot, int expert, int part, int block) {
    if (expert < 0) return;
    const Half* all = reinterpret_cast<const Half*>(from.products);
    products = Packed::of_products(all + u64(u32(slots.position(slot))) * u32(from.outputs) + BLOCK * block);
    svh = Packed::of_block(from.svh + u64(u32(expert)) * u32(from.outputs) + BLOCK * block);
    step = from.scales[slot * from.parts + part].step;
  }

  // Still to be multiplied by `step`.
  DEVICE Quarter values() const { return Quarter::rotated_products(products) * Quarter::from_f16(svh); }
};

// Thread blocks take `parts` parts from `first_part` in turn. A row is read once for all its slots. Strides count BF16
// values.
template <int BLOCKS, int TOP_K>
__global__ void __launch_bounds__(row_threads(BLOCKS))
    rows_in(const Half* x, int row_stride, int part_stride, int first_part, int parts, Projection to, Slots slots) {
  let_next_kernel_start();
  const RowPlace<BLOCKS> place(blockIdx.x / parts, slots.count / TOP_K);
  const int part = first_part + blockIdx.x % parts, first_slot = place.row * TOP_K;
  wait_for_previous_kernel();
  x += u64(place.row) * u32(row_stride) + u64(part) * u32(part_stride) + BLOCK * place.block;
  const Packed row = place.exists ? Packed::of_block(x) : Packed{};
  int next = place.exists ? slots.expert(first_slot) : -1;
#pragma unroll 1
  for (int choice = 0; choice < TOP_K; ++choice) {
    const int expert = next;
    if (place.exists && choice + 1 < TOP_K) next = slots.expert(first_slot + choice + 1);
    const Half* suh = to.suh + u64(max(expert, 0) * to.parts + part) * (BLOCK * BLOCKS) + BLOCK * place.block;
    const Quarter scaled = Quarter::from_bf16(row) * Quarter::from_f16(Packed::of_block(suh));
    place.write(scaled, to, slots, first_slot + choice, part, expert >= 0, choice);
  }
}

// From the products of gate and up to the activations of down. Here a row is a slot.
template <int BLOCKS>
__global__ void __launch_bounds__(row_threads(BLOCKS))
    rows_swiglu(Projection from, float limit, Projection to, Slots slots) {
  let_next_kernel_start();
  const RowPlace<BLOCKS> place(blockIdx.x, slots.count);
  wait_for_previous_kernel();
  const int slot = place.row, expert = place.exists ? slots.expert(slot) : -1;
  const SlotOutputs gates(from, slots, slot, expert, 0, place.block);
  const SlotOutputs ups(from, slots, slot, expert, 1, BLOCKS + place.block);
  const Quarter gate = gates.values(), up = ups.values();
  const Quarter hidden = Quarter::of(
      [&](int tile, int i) { return swiglu(gate.v[tile][i] * gates.step, up.v[tile][i] * ups.step, limit); });
  const Packed suh = Packed::of_block(to.suh + u64(max(expert, 0)) * (BLOCK * BLOCKS) + BLOCK * place.block);
  place.write(hidden * Quarter::from_f16(suh), to, slots, slot, 0, expert >= 0, 0);
}

// Adds up a row's slots in their order. A dense layer has no weights.
template <int TOP_K, bool FLOAT32>
__global__ void __launch_bounds__(128) rows_out(Projection from, Slots slots, const float* weights, void* out) {
  let_next_kernel_start();
  const u32 number = blockIdx.x * 32 + threadIdx.x / 4, blocks = u32(from.outputs) / BLOCK;
  const int row = number / blocks, block = number % blocks, part = from.part_of_block[block];
  const bool exists = row < slots.count / TOP_K;
  wait_for_previous_kernel();
  Quarter sum = {};
#pragma unroll 1
  for (int slot = row * TOP_K; slot < (row + 1) * TOP_K; ++slot) {
    const int expert = exists ? slots.expert(slot) : -1;
    const SlotOutputs outputs(from, slots, slot, expert, part, block);
    const float factor = weights && expert >= 0 ? outputs.step * weights[slot] : outputs.step;
    const Quarter term = outputs.values();
    sum = Quarter::of([&](int tile, int i) { return fmaf(term.v[tile][i], factor, sum.v[tile][i]); });
  }
  if (!exists) return;
  constexpr int TOGETHER = FLOAT32 ? 4 : 8;
#pragma unroll
  for (int n = 0; n < 32; n += TOGETHER) {
    const u64 index = (u64(number) * BLOCK + 64 * (n / 16) + 16 * lane_member() + n % 16) / TOGETHER;
    const float* v = sum.v[n / 16] + n % 16;
    const auto pair = [&](int i) { return to_bf16x2(v[i], v[i + 1]); };
    if constexpr (FLOAT32) static_cast<float4*>(out)[index] = {v[0], v[1], v[2], v[3]};
    else static_cast<uint4*>(out)[index] = {pair(0), pair(2), pair(4), pair(6)};
  }
}
