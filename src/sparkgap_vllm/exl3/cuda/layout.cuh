// What the kernels of one projection share, and where each value lies.
//
// A lane is (group, member) = (lane / 4, lane % 4), as in the mma instructions. Of a block of 128 channels, a lane's
// "quad" is channels 16 * group + 2 * member + {0, 1, 8, 9}: the order in which a trellis stream visits them.
#pragma once

#include "ptx.cuh"

constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr int BLOCK = 128;
constexpr int PANEL_INPUTS = 64;  // a panel is 64 inputs by 128 outputs: one 16 x 16 tile for each lane
constexpr int LINE_BYTES = 128;   // one slot's activations for one panel

enum Codebook { THREE_INST, MCG, MUL1 };

// What a projection's activations and products are made of in decode. In prefill both are F16.
enum Arithmetic {
  DECODE_BYTES,   // two signed bytes; 32-bit integer sums
  DECODE_HALVES,  // F16; 32-bit fixed-point sums
};

constexpr float FIXED_POINT_ONE = 128;  // in the sums of DECODE_HALVES

// A slot is one row sent to one expert. A dense layer has no ids, and one slot a row.
struct Slots {
  const int* ids;
  const int* positions;  // prefill of experts only: where sorting by expert put each slot
  int count, top_k, experts;

  // Negative where this rank does not hold the expert.
  DEVICE int expert(int slot) const {
    const int id = ids ? ids[slot] : 0;
    return id < experts ? id : -1;
  }
  DEVICE int position(int slot) const { return positions ? positions[slot] : slot; }
};

// Turns a slot's products into real numbers: (product + offset) * step.
struct __align__(8) Scale {
  float step;
  int offset;
};

// Parts are matrices with the same number of inputs, side by side.
struct Projection {
  const unsigned short* suh;  // F16 [experts, parts, inputs]
  const unsigned short* svh;  // F16 [experts, outputs]
  const int* part_of_block;   // [outputs / 128]
  u8* activations;            // [parts, inputs / 64, positions, LINE_BYTES]
  Scale* scales;              // [slots, parts]
  u8* products;               // [positions, outputs]
  int inputs, outputs, parts;

  DEVICE int steps() const { return u32(inputs) / PANEL_INPUTS; }
  DEVICE u8* line(const Slots& slots, int part, int step, int position) const {
    return activations + (u64(part * steps() + step) * slots.count + position) * LINE_BYTES;
  }
};

// The packed bits of those matrices of a projection that have one width.
struct Trellis {
  const u8* panels;            // [experts of this width, blocks, inputs / 64, words of a tile, lane]
  const int* index_of_expert;  // negative for an expert of another width; null when there is none
  int first_block, blocks;

  DEVICE int index(int expert) const { return index_of_expert && expert >= 0 ? index_of_expert[expert] : expert; }
};

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int lane_group() { return lane() / 4; }
DEVICE int lane_member() { return lane() % 4; }

// The shuffle tells the compiler that the whole warp has one value.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE int warp() { return uniform(threadIdx.x / 32); }

// Makes the compiler keep a value in a register, where it would compute it again in every turn of a loop.
DEVICE u32 pinned(u32 value) { return __shfl_sync(ALL_LANES, value, lane()); }

// In a line of bytes, a tile has 16 low bytes in the first half and 16 high bytes in the second.
DEVICE int byte_plane_offset(int tile, int plane) { return 64 * plane + 16 * tile; }

// In a line of F16, a tile has two pieces of 16 bytes. Odd lines swap them, which spreads two rows over all banks.
DEVICE int half_piece_offset(int tile, int piece, int position) { return 64 * (piece ^ (position & 1)) + 16 * tile; }

// Where in a block's products a quad lies. Each order makes the multiplying warp's stores whole sectors.
DEVICE int decode_product_index(int group, int member, int i) { return 32 * member + 8 * i + group; }
DEVICE int prefill_product_index(int group, int member) { return 32 * member + 4 * group; }

template <int BEGIN, int END, class Body>
DEVICE void unrolled_between(Body&& body) {
  if constexpr (BEGIN < END) {
    body.template operator()<BEGIN>();
    unrolled_between<BEGIN + 1, END>(body);
  }
}

// A loop whose index is a template argument.
template <int COUNT, class Body>
DEVICE void unrolled(Body&& body) {
  unrolled_between<0, COUNT>(body);
}
