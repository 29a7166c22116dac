// An expert's activation.
#pragma once

#include "ptx.cuh"

DEVICE float swiglu(float gate, float up, float limit) {
  // Comparisons, because fminf would turn a NaN into the limit.
  gate = gate > limit ? limit : gate;
  up = fabsf(up) > limit ? copysignf(limit, up) : up;
  return __fdividef(gate, 1 + __expf(-gate)) * up;
}
