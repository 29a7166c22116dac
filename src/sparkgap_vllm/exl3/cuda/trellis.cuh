// From packed bits to weights. Every instruction here is paid once for each weight of the model.
#pragma once

#include "layout.cuh"

constexpr int CODE_BITS = 16;
constexpr int RUN = 32;  // run r of a tile's stream holds all 16 inputs of outputs r and r + 8
constexpr int RUNS_PER_TILE = 8;

// A mul1 weight is MUL1_STEP * (byte sum - MUL1_ZERO), but for its rounding to F16.
constexpr u32 MUL1_SLOPE_F16 = 0x1EEE, MUL1_OFFSET_F16 = 0xC931;
constexpr double MUL1_STEP = 0x1.BB8p-8, MUL1_ZERO = 0x1.4C4p3 / MUL1_STEP - 1024;

// Widths are counted in half bits, for the sake of 1.5, 2.5 and 3.5.
constexpr int panel_bytes(int half_bits) { return PANEL_INPUTS * BLOCK * half_bits / 16; }

// One lane's share of a tile: RUNS consecutive runs, after the word that comes before them in the circular stream.
template <int HALF_BITS, Codebook CODEBOOK, int RUNS>
struct Stream {
  static constexpr int TILE_WORDS = 4 * HALF_BITS, WORDS = RUNS * HALF_BITS / 2;
  u32 words[1 + WORDS];

  // Where in a stage of the ring a lane finds its words.
  struct Place {
    u32 first, previous;

    DEVICE Place(int panel_offset, int first_run)
        : first(pinned(panel_offset + 4 * (32 * (first_run * HALF_BITS / 2) + lane()))),
          previous(pinned(first + 4 * 32 * (first_run ? -1 : TILE_WORDS - 1))) {}
  };

  DEVICE Stream(u32 stage, Place place) {
    words[0] = load_shared_word(stage + place.previous);
#pragma unroll
    for (int i = 0; i < WORDS; ++i) words[1 + i] = load_shared_word(stage + place.first + 4 * 32 * i);
  }

  // From a panel in global memory.
  DEVICE Stream(const u32* panel, int first_run) {
    const u32* first = panel + 32 * (first_run * HALF_BITS / 2) + lane();
    words[0] = first[32 * (first_run ? -1 : TILE_WORDS - 1)];
#pragma unroll
    for (int i = 0; i < WORDS; ++i) words[1 + i] = first[32 * i];
  }

  // Weight I's code, multiplied out. With SPARE_ALU the multiplier, which has less to do, cuts out some codes.
  template <int I, bool SPARE_ALU>
  DEVICE u32 product() const {
    constexpr u32 FACTOR = CODEBOOK == MUL1 ? 0x83DCD12D : CODEBOOK == MCG ? 0xCBAC1FED : 89226354;
    constexpr u32 ADDEND = CODEBOOK == THREE_INST ? 64248484 : 0;
    constexpr int START = view_start(I), BYTE = (code_start(I) - START) / 8;
    if constexpr (SPARE_ALU && BYTE == 0) {
      return __dp2a_lo(view<START>(), 0x0100u, 0u) * FACTOR + ADDEND;
    } else {
      // A byte permutation cannot add zeros, but it can write the code twice. That is code * 0x10001, and
      // 0xFFFF0001 is the inverse of 0x10001.
      constexpr u32 HIGH = 3 - BYTE, LOW = BYTE == 3 ? 7 : 2 - BYTE;
      const u32 twice = __byte_perm(view<START>(), BYTE == 3 ? view<START + 32>() : 0, (HIGH << 4 | LOW) * 0x101);
      return twice * (FACTOR * 0xFFFF0001u) + ADDEND;
    }
  }

  // A register whose four bytes (mul1) or two halves (the others) add up to weight I. The tensor core does the adding.
  template <int I>
  DEVICE u32 terms() const {
    if constexpr (CODEBOOK == MUL1) return product<I, true>();
    else return mask_and_flip(product<I, true>(), 0x8FFF8FFF, 0x3B603B60);
  }

  // mul1 only: the byte sums of weights I and I + 1, each added to `base`, in 16 bits each.
  template <int I>
  DEVICE u32 byte_sums(u32 base) const {
    const u32 first = __dp4a(product<I, false>(), 0x01010101u, base);
    return __byte_perm(first, __dp4a(product<I + 1, false>(), 0x01010101u, base), 0x5410);
  }

  // Weights I and I + 1 in F16, exactly as the format defines them.
  template <int I>
  DEVICE u32 pair() const {
    if constexpr (CODEBOOK == MUL1) {
      constexpr u32 F16_1024 = 0x6400;  // whose last place is worth one
      return f16x2_fma(byte_sums<I>(F16_1024), MUL1_SLOPE_F16 * 0x10001, MUL1_OFFSET_F16 * 0x10001);
    } else {
      const u32 first = terms<I>(), second = terms<I + 1>();
      return f16x2_add(__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632));
    }
  }

 private:
  static constexpr int code_start(int i) { return 32 + (i + 1) * HALF_BITS / 2 - CODE_BITS; }

  // Codes that start a whole number of bytes apart share shifted views of the stream. This picks as few as possible,
  // and gives the start of the one that holds the first byte of code i.
  static constexpr int view_start(int i) {
    if (code_start(i) % 8 == 0) return code_start(i) / 32 * 32;
    int start = -64;
    for (int earlier = 0; earlier <= i; ++earlier) {
      const int bit = code_start(earlier);
      if (bit % 8 != code_start(i) % 8) continue;
      if (bit >= start + 32) start = bit;
      if (earlier < i && bit == start + 24) start += 32;
    }
    return start;
  }

  template <int START>
  DEVICE u32 view() const {
    constexpr int WORD = START / 32, SHIFT = START % 32;
    if constexpr (WORD > WORDS) return 0;
    else if constexpr (WORD == WORDS || SHIFT == 0) return words[WORD] << SHIFT;
    else return __funnelshift_l(words[WORD + 1], words[WORD], SHIFT);
  }
};
