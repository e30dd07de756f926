// How the blocks of `fused_moe.cu` send each other the router's scores and the activations.
//
// A word in global memory is its own flag: it is zero until it is sent. It is sent inverted, since the GPU's arithmetic
// never makes the NaN whose bits are all ones. A launch uses one of two buffers, and zeroes the other for the next.
//
// Constants: EXPERTS, without the shared one; TOP_K.
#pragma once
#include "common.cuh"

constexpr int BLOCKS = 128;
constexpr int ROWS = 8;                // at most
constexpr int CHOICES = TOP_K + 1;     // the last is the shared expert
constexpr int PAIRS = ROWS * CHOICES;  // a (row, choice) pair has the number row * CHOICES + choice
constexpr int MOST_POLLS = 1 << 25;    // which take about ten seconds

struct Messages {
  u32 scores[ROWS][EXPERTS];
  u32 activations[PAIRS][BLOCKS];  // two in BF16 from each block
};

// All zeros before the first launch.
struct Exchange {
  u32 launches;
  alignas(128) Messages buffers[2];
};

INLINE void send(u32* target, u32 value) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(target), "r"(~value) : "memory");
}

INLINE u32 read(const u32* source) {
  u32 word;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(source) : "memory");
  return word;
}

INLINE uint4 read_four(const u32* source) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(source)
               : "memory");
  return words;
}

INLINE bool has_arrived(u32 word) { return word != 0; }
INLINE bool has_arrived(uint4 words) { return min(min(words.x, words.y), min(words.z, words.w)) != 0; }

INLINE u32 value_of(u32 word) { return ~word; }
INLINE uint4 value_of(uint4 words) { return {~words.x, ~words.y, ~words.z, ~words.w}; }

// A warp repeats `attempt()` until it returns true in all lanes.
// If some block cannot get a multiprocessor, the launch fails instead of hanging.
template <class Attempt>
INLINE void poll(Attempt attempt) {
  ROLLED for (int polls = 0; polls < MOST_POLLS; ++polls) {
    if (__all_sync(WARP, attempt())) return;
  }
  __trap();
}

// One warp of each block zeroes a part.
INLINE void clear(Messages& messages) {
  uint4* words = reinterpret_cast<uint4*>(&messages);
  ROLLED for (int i = blockIdx.x * 32 + threadIdx.x % 32; i < sizeof(Messages) / 16; i += BLOCKS * 32) words[i] = {};
}
