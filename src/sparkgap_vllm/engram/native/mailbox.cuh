// The GPU's side of a mailbox. These kernels use only fixed addresses, so a CUDA graph may replay them.
#pragma once

#include "mailbox.h"

constexpr int VALUES = 256, VALUES_PER_SCALE = 32, ROW_BYTES = VALUES + VALUES / VALUES_PER_SCALE;

inline void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

inline long long load_acquire(const long long *address) {
  long long value;
  asm volatile("ld.acquire.sys.s64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

inline void store_release(long long *address, long long value) {
  asm volatile("st.release.sys.s64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

inline long long now_ns() {
  long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// One block. `hashes` is [tokens, columns] with these strides. A token that is padding asks for no row, and gets zeros.
__global__ void engram_ask(Mailbox *box, int *rows, const int *hashes, const bool *is_padding, int tokens, int columns,
                           int token_stride, int column_stride) {
  wait_for_previous_kernel();
  for (int at = threadIdx.x; at < tokens * columns; at += blockDim.x) {
    int token = at / columns;
    rows[at] = is_padding && is_padding[token] ? -1 : hashes[token * token_stride + at % columns * column_stride];
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    box->count = tokens * columns;
    store_release(&box->asked, load_acquire(&box->asked) + 1);
  }
}

// One thread. Without the rows it ends the process's work on the GPU, so that no rank's step gives a token.
__global__ void engram_wait(Mailbox *box) {
  wait_for_previous_kernel();
  long long asked = load_acquire(&box->asked);
  if (load_acquire(&box->served) == asked) return;
  long long began = now_ns(), limit_ns = load_acquire(&box->limit_ns);
  for (long long served; (served = load_acquire(&box->served)) != asked;) {
    if (served < 0 || now_ns() - began > limit_ns) {
      const char *cause = served < 0 ? "sparkgap: Engram's rows could not be read" : "sparkgap: Engram's rows never came";
      __assertfail(cause, "mailbox.cuh", __LINE__, "engram_wait", sizeof(char));
    }
  }
  box->waited_ns = load_acquire(&box->waited_ns) + now_ns() - began;
}

// Two FP8 values, times the scale, as BF16.
inline unsigned scaled(unsigned short pair, float scale) {
  unsigned result;
  asm("{ .reg .b32 both; .reg .f16 a, b; .reg .f32 x, y;"
      "  cvt.rn.f16x2.e4m3x2 both, %1; mov.b32 {a, b}, both; cvt.f32.f16 x, a; cvt.f32.f16 y, b;"
      "  mul.f32 x, x, %2; mul.f32 y, y, %2; cvt.rn.bf16x2.f32 %0, y, x; }"
      : "=r"(result)
      : "h"(pair), "f"(scale));
  return result;
}

// A warp for each row. The loads are volatile because the host writes these bytes.
__global__ void engram_decode(const unsigned char *fetched, uint4 *out, int rows) {
  wait_for_previous_kernel();
  int thread = blockIdx.x * blockDim.x + threadIdx.x, row = thread / 32, lane = thread % 32;
  if (row >= rows) return;
  auto words = reinterpret_cast<const volatile unsigned long long *>(fetched + size_t(row) * ROW_BYTES);
  unsigned long long values = words[lane], scales = words[VALUES / 8];
  // A scale's byte is the exponent field of its power of two.
  float scale = __uint_as_float(unsigned(scales >> 8 * (8 * lane / VALUES_PER_SCALE) & 0xFF) << 23);
  out[thread] = {scaled(values, scale), scaled(values >> 16, scale), scaled(values >> 32, scale), scaled(values >> 48, scale)};
}
