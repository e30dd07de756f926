// What a kernel does before `begin`, to shorten the work after it.
#pragma once
#include "common.cuh"

// The next kernel may then overlap both this one and the one before it. Read "The launch-order contract" in
// docs/kernels.md.
INLINE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// 16 bytes of weights that are read once. The compiler may not move this load down to its use, past `begin`.
INLINE uint4 load_weights(const void* source) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}
