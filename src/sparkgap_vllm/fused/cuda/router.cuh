// V4.1's router: a row's score for each expert, and the experts whose scores are highest with their biases.
#pragma once

#include "streams.cuh"

constexpr int ROUTER_EXPERTS = 32, ROUTER_CHANNELS = 512;  // of one thread block

// Takes the rows before their norm, so that it can start sooner. Leaves sums of [rows, slices of the channels, experts
// and then the row's squares]. A warp has 64 channels of the thread block's experts.
__global__ void __launch_bounds__(256)
    project_router(const unsigned short* x, const unsigned short* norm, const unsigned short* matrix, float* sums,
                   int rows, int hidden, int experts) {
  constexpr int WARPS = ROUTER_CHANNELS / 64, TILES = ROUTER_EXPERTS / 16;
  static_assert(WARPS == ROW_GROUP);
  __shared__ float by_warp[WARPS][ROW_GROUP][ROUTER_EXPERTS + 4];
  let_next_kernel_start();
  const int slices = u32(hidden + ROUTER_CHANNELS - 1) / ROUTER_CHANNELS, slice = blockIdx.x % slices;
  const int own_warp = warp(), first_expert = blockIdx.x / slices * ROUTER_EXPERTS;
  const int channel = ROUTER_CHANNELS * slice + 64 * own_warp + 8 * lane_member();
  const auto load = [&](const unsigned short* all, int row, int half) {
    return channel < hidden ? Octet::at(all + row * hidden + channel + 32 * half) : Octet{};
  };
  Octet weights[2 * TILES][2];
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i)
    weights[i / 2][i % 2] = load(matrix, min(first_expert + i / 2 * 8 + lane_group(), experts - 1), i % 2);
  const Octet norms[2] = {load(norm, 0, 0), load(norm, 0, 1)};

  wait_for_previous_kernel();
  for (int first_row = 0; first_row < rows; first_row += ROW_GROUP) {
    const int row = min(first_row + lane_group(), rows - 1);
    const Octet values[2] = {load(x, row, 0), load(x, row, 1)};
    float products[TILES][4] = {}, squares = 0;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int half = step / 2, pair = step % 2 * 2;
      float scaled[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float value = values[half][2 * pair + i];
        scaled[i] = value * norms[half][2 * pair + i], squares = fmaf(value, value, squares);
      }
      u32 high[2], low[2];
      split(scaled[0], scaled[1], high[0], low[0]);
      split(scaled[2], scaled[3], high[1], low[1]);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const u32 *upper = weights[2 * tile][half].pairs + pair, *lower = weights[2 * tile + 1][half].pairs + pair;
        mma_bf16(products[tile], {upper[0], lower[0], upper[1], lower[1]}, high[0], high[1]);
        mma_bf16(products[tile], {upper[0], lower[0], upper[1], lower[1]}, low[0], low[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * TILES; ++i)
      by_warp[own_warp][2 * lane_member() + i % 2][i / 2 * 8 + lane_group()] = products[i / 4][i % 4];
    squares += __shfl_xor_sync(ALL_LANES, squares, 1);
    squares += __shfl_xor_sync(ALL_LANES, squares, 2);
    if (lane_member() == 0) by_warp[own_warp][lane_group()][ROUTER_EXPERTS] = squares;
    __syncthreads();
    float total = 0, all_squares = 0;
#pragma unroll
    for (const auto& of_warp : by_warp)
      total += of_warp[own_warp][lane()], all_squares += of_warp[own_warp][ROUTER_EXPERTS];
    if (first_row + own_warp < rows) {
      float* of_row = sums + ((first_row + own_warp) * slices + slice) * (experts + 1);
      if (first_expert + lane() < experts) of_row[first_expert + lane()] = total;
      if (first_expert + lane() == 0) of_row[experts] = all_squares;
    }
    __syncthreads();
  }
}

struct Routing {
  const float* sums;
  const float* biases;        // [experts]
  const float* image_biases;  // for an image's tokens; null if the model has none
  const u8* tokens;           // [rows], integers of token_bytes each
  const bool* is_dead;        // [rows], or null. Such a row gets expert -1.
  int* ids;                   // [rows, top_k]
  float* weights;
  int hidden, experts, top_k, token_bytes, first_image_token, image_tokens;
  float epsilon, total_weight;
};

// An integer that sorts as the number does, and is above 0.
DEVICE u32 sortable(float value) {
  const u32 bits = __float_as_uint(value == value ? value : -1e30f);
  return bits ^ (bits >> 31 ? 0xFFFFFFFF : 0x80000000);
}

// A thread block for each row, with a thread for each expert. Of experts that tie, the first wins.
template <int WARPS, int SLICES>
__global__ void __launch_bounds__(32 * WARPS) choose_experts(const __grid_constant__ Routing routing) {
  __shared__ float scores[32 * WARPS];
  __shared__ u32 ranks[WARPS][32];
  let_next_kernel_start();
  const int row = blockIdx.x, expert = min(int(threadIdx.x), routing.experts - 1);
  const float bias = routing.biases[expert], image_bias = routing.image_biases ? routing.image_biases[expert] : bias;

  wait_for_previous_kernel();
  const u32 token = *reinterpret_cast<const u32*>(routing.tokens + row * routing.token_bytes);
  const bool is_image = token - routing.first_image_token < routing.image_tokens;
  const bool is_dead = routing.is_dead && routing.is_dead[row];
  float logit = 0, squares = 0;
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    const float* sums = routing.sums + (row * SLICES + slice) * (routing.experts + 1);
    logit += sums[expert], squares += sums[routing.experts];
  }
  logit *= rsqrtf(squares / routing.hidden + routing.epsilon);
  const float score = sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
  scores[threadIdx.x] = score;
  ranks[threadIdx.x / 32][lane()] = threadIdx.x == expert ? sortable(score + (is_image ? image_bias : bias)) : 0;
  __syncthreads();
  if (threadIdx.x >= 32) return;

  u32 left[WARPS];
#pragma unroll
  for (int i = 0; i < WARPS; ++i) left[i] = ranks[i][lane()];
  int chosen = 0;  // Lane n keeps the nth.
  for (int choice = 0; choice < routing.top_k; ++choice) {
    u32 best = 0, id = 0;
#pragma unroll
    for (int i = 0; i < WARPS; ++i) {
      if (left[i] > best) best = left[i], id = 32 * i + lane();
    }
    const bool is_top = best == __reduce_max_sync(ALL_LANES, best);
    id = ~__reduce_max_sync(ALL_LANES, is_top ? ~id : 0);
#pragma unroll
    for (int i = 0; i < WARPS; ++i) left[i] = id == 32 * i + lane() ? 0 : left[i];
    if (lane() == choice) chosen = id;
  }
  const float weight = lane() < routing.top_k ? scores[chosen] : 0, total = warp_sum(weight);
  if (lane() >= routing.top_k) return;
  routing.ids[row * routing.top_k + lane()] = is_dead ? -1 : chosen;
  routing.weights[row * routing.top_k + lane()] =
      is_dead ? 0 : weight * (routing.total_weight / (total > 0 ? total : 1));
}
