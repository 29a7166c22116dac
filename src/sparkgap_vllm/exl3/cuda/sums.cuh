// Decode's three ways of multiplying a panel. Each keeps a warp's integer sums for TILES groups of rows.
#pragma once

#include "trellis.cuh"

DEVICE uint4 load_words(u32 in_shared) { return load_shared_words(in_shared); }
DEVICE uint4 load_words(const u8* in_global) { return *reinterpret_cast<const uint4*>(in_global); }

// A lane's activations for one panel, for mul1. An mma's eight columns are the low and high bytes of four rows.
struct ByteColumns {
  static constexpr int ROWS = 4;
  u32 words[4];

  static DEVICE int row() { return lane_group() / 2; }
  static DEVICE int offset(int position) { return byte_plane_offset(lane_member(), lane_group() % 2); }
  template <class Address>
  DEVICE void load(Address lines, u32 offset) {
    const uint4 bytes = load_words(lines + offset);
    words[0] = bytes.x, words[1] = bytes.y, words[2] = bytes.z, words[3] = bytes.w;
  }
  DEVICE u32 repeated(int input) const { return __byte_perm(words[input / 4], 0, 0x1111 * (input % 4)); }
};

// The same for the other codebooks, where the columns are eight rows in F16.
struct HalfColumns {
  static constexpr int ROWS = 8;
  u32 words[8];

  static DEVICE int row() { return lane_group(); }
  static DEVICE int offset(int position) { return half_piece_offset(lane_member(), 0, position); }
  template <class Address>
  DEVICE void load(Address lines, u32 offset) {
    const uint4 first = load_words(lines + offset);
    const uint4 second = load_words(lines + (offset ^ 64));
    words[0] = first.x, words[1] = first.y, words[2] = first.z, words[3] = first.w;
    words[4] = second.x, words[5] = second.y, words[6] = second.z, words[7] = second.w;
  }
  DEVICE u32 repeated(int input) const { return __byte_perm(words[input / 2], 0, input % 2 ? 0x3232 : 0x1010); }
};

// Gives each weight's terms to the tensor core as they are, against its activation repeated once for each term.
template <class Accumulator, int RUNS, int TILES, class Weights, class Columns>
DEVICE void multiply_terms(Accumulator (&sums)[RUNS][TILES][4], const Weights& weights, const Columns (&x)[TILES]) {
  unrolled<8 * RUNS>([&]<int N>() {
    // Either all repeated activations or all runs' shifted words stay in registers: whichever are fewer.
    constexpr bool BY_RUN = 2 * TILES <= RUNS;
    constexpr int R = BY_RUN ? N / 8 : N % RUNS, INPUT = 2 * (BY_RUN ? N % 8 : N / RUNS);
    constexpr int I = RUN * R + INPUT / 4 * 8 + INPUT % 4;
    const u32 terms[4] = {weights.template terms<I>(), weights.template terms<I + 4>(), weights.template terms<I + 1>(),
                          weights.template terms<I + 5>()};
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      mma(sums[R][tile], terms, x[tile].repeated(INPUT), x[tile].repeated(INPUT + 1));
  });
}

// Joins the columns of a row's low and high bytes. This may wrap around; the final total fits, so it comes out right.
DEVICE u32 join_bytes(const int (&columns)[4], int upper) { return columns[2 * upper] + 256u * columns[2 * upper + 1]; }

// mul1 for a few rows, at the least cost for each weight.
template <int RUNS, int TILES>
struct TermSums {
  int sums[RUNS][TILES][4] = {};

  template <class Weights>
  DEVICE void add(const Weights& weights, const ByteColumns (&x)[TILES]) {
    multiply_terms(sums, weights, x);
  }
  DEVICE int total(int run, int upper, int tile, int) const { return join_bytes(sums[run][tile], upper); }
};

// mul1 for more rows. Adding a weight's four bytes first leaves two, which halves the mma and gives the same integers.
template <int RUNS, int TILES>
struct DigitSums {
  int low[RUNS][TILES][4] = {}, high[RUNS][TILES][4] = {};

  template <class Weights>
  DEVICE void add(const Weights& weights, const ByteColumns (&x)[TILES]) {
    unrolled<2 * RUNS>([&]<int N>() {
      constexpr int R = N / 2, WORD = 2 * (N % 2);
      u32 low_digits[4], high_digits[4];
      unrolled<4>([&]<int QUAD>() {
        constexpr int I = 16 * N + 4 * QUAD;
        const u32 first = weights.template byte_sums<I>(0), second = weights.template byte_sums<I + 2>(0);
        low_digits[QUAD] = __byte_perm(first, second, 0x6420), high_digits[QUAD] = __byte_perm(first, second, 0x7531);
      });
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        mma(low[R][tile], low_digits, x[tile].words[WORD], x[tile].words[WORD + 1]);
        mma(high[R][tile], high_digits, x[tile].words[WORD], x[tile].words[WORD + 1]);
      }
    });
  }
  DEVICE int total(int run, int upper, int tile, int) const {
    return join_bytes(low[run][tile], upper) + 256 * join_bytes(high[run][tile], upper);
  }
};

// The other codebooks. Each panel is rounded by itself: a longer sum of floats would depend on how the work was cut.
template <int RUNS, int TILES>
struct FixedPointSums {
  int sums[RUNS][TILES][4] = {};

  template <class Weights>
  DEVICE void add(const Weights& weights, const HalfColumns (&x)[TILES]) {
    float panel[RUNS][TILES][4] = {};
    multiply_terms(panel, weights, x);
    unrolled<RUNS * TILES>([&]<int N>() {
      constexpr int R = N / TILES, TILE = N % TILES;
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[R][TILE][i] += __float2int_rn(FIXED_POINT_ONE * panel[R][TILE][i]);
    });
  }
  DEVICE int total(int run, int upper, int tile, int column) const { return sums[run][tile][2 * upper + column]; }
};

template <Codebook CODEBOOK>
DEVICE auto no_columns() {
  if constexpr (CODEBOOK == MUL1) return ByteColumns{};
  else return HalfColumns{};
}

template <Codebook CODEBOOK, int RUNS, int TILES>
DEVICE auto zero_sums() {
  if constexpr (CODEBOOK != MUL1) return FixedPointSums<RUNS, TILES>{};
  else if constexpr (TILES < 3) return TermSums<RUNS, TILES>{};
  else return DigitSums<RUNS, TILES>{};
}
