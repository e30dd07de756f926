// The keys of a block of `fused_groups.cu`: the union of one part of the selections of its row group.
//
// Selections are in ascending order of position. So if rows select mostly the same keys, their parts hold mostly the
// same keys too. The union lists each key where the rows first name it, so its order does not depend on the slots.
//
// Constants: MOST_PLACES, in a part of one row's selection.
#pragma once
#include "common.cuh"

constexpr int WARPS = 20;
constexpr int THREADS = 32 * WARPS;
constexpr int GROUP_ROWS = 4;
constexpr int ROW_THREADS = 128;  // that list a row's places
constexpr int THREAD_PLACES = (MOST_PLACES + ROW_THREADS - 1) / ROW_THREADS;
constexpr int TILE = 64;  // keys
constexpr int MOST_KEYS = (GROUP_ROWS * MOST_PLACES + TILE - 1) / TILE * TILE;

// A key's marks have a bit for each row that selected it, and this one if the previous kernel is writing it.
constexpr u32 NEW = 1 << GROUP_ROWS;

// The last warps have none, and get GROUP_ROWS.
INLINE int listed_row() { return threadIdx.x / ROW_THREADS; }

// One of `parts` nearly equal parts of the places from `start` to `end`.
struct Run {
  int first;
  int length;

  INLINE static Run of(u32 start, u32 end, u32 part, u32 parts) {
    const u32 before = (end - start) * part / parts;
    const u32 through = (end - start) * (part + 1) / parts;
    return {int(start + before), int(through - before)};
  }
};

// A thread's share of a part of its row's selection. An empty place has the slot -1.
struct Places {
  int slots[THREAD_PLACES];

  // A short context fills only the first places. So those and the rest are each divided evenly among the parts.
  INLINE void load(const int* selection, int k, int filled, int part, int parts, bool row_exists) {
    const Run front = Run::of(0, filled, part, parts);
    const Run back = Run::of(filled, k, part, parts);
    UNROLL for (int i = 0; i < THREAD_PLACES; ++i) {
      const int number = (threadIdx.x % ROW_THREADS / 32 * THREAD_PLACES + i) * 32 + threadIdx.x % 32;
      const int place = number < front.length ? front.first + number : back.first + number - front.length;
      slots[i] = row_exists && number < front.length + back.length ? selection[place] : -1;
    }
  }
};

// A hash table from slots to their marks.
struct alignas(16) MarkTable {
  static constexpr int BITS = 12;
  static constexpr int SIZE = 1 << BITS;
  static constexpr int FREE = -1;
  static_assert(2 * MOST_KEYS <= SIZE);

  int slots[SIZE];
  u32 marks[SIZE];

  INLINE void clear() {
    ROLLED for (int i = threadIdx.x; i < SIZE / 4; i += THREADS) {
      reinterpret_cast<int4*>(slots)[i] = {FREE, FREE, FREE, FREE};
      reinterpret_cast<uint4*>(marks)[i] = {};
    }
  }

  // Returns the slot's entry.
  INLINE int add_mark(int slot, u32 mark) {
    constexpr u32 GOLDEN_RATIO = 0x9E3779B9;
    ROLLED for (int entry = u32(slot) * GOLDEN_RATIO >> (32 - BITS);; entry = (entry + 1) % SIZE) {
      const int holder = atomicCAS(&slots[entry], FREE, slot);
      if (holder != FREE && holder != slot) continue;
      atomicOr(&marks[entry], mark);
      return entry;
    }
  }
};

struct alignas(16) Union {
  int slots[MOST_KEYS];
  u8 marks[MOST_KEYS];  // zero past the last key
  int warp_counts[WARPS];

  // All threads call it. `written` is a slot that the previous kernel writes, or -1. Returns the number of keys.
  INLINE int fill(MarkTable& table, const Places& places, int written) {
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    table.clear();
    static_assert(MOST_KEYS / 4 <= THREADS);
    if (threadIdx.x < MOST_KEYS / 4) reinterpret_cast<u32*>(marks)[threadIdx.x] = 0;
    __syncthreads();

    // Step 1: mark the slots.
    const u32 own_mark = 1 << listed_row();
    int entries[THREAD_PLACES] = {};
    if (written >= 0) table.add_mark(written, NEW);
    UNROLL for (int i = 0; i < THREAD_PLACES; ++i) {
      if (places.slots[i] >= 0) entries[i] = table.add_mark(places.slots[i], own_mark);
    }
    __syncthreads();

    // Step 2: count the keys that no earlier row has selected.
    u32 found[THREAD_PLACES];
    u32 listing_lanes[THREAD_PLACES];
    int count = 0;
    UNROLL for (int i = 0; i < THREAD_PLACES; ++i) {
      found[i] = table.marks[entries[i]];
      const bool is_first = places.slots[i] >= 0 && (found[i] & (own_mark - 1)) == 0;
      listing_lanes[i] = __ballot_sync(WARP, is_first);
      count += __popc(listing_lanes[i]);
    }
    if (lane == 0) warp_counts[warp] = count;
    __syncthreads();

    // Step 3: list them.
    const int of_warp = lane < WARPS ? warp_counts[lane] : 0;
    int listed = __reduce_add_sync(WARP, lane < warp ? of_warp : 0);
    UNROLL for (int i = 0; i < THREAD_PLACES; ++i) {
      const int key = listed + __popc(listing_lanes[i] & ((1u << lane) - 1));
      if (listing_lanes[i] >> lane & 1) {
        slots[key] = places.slots[i];
        marks[key] = found[i];
      }
      listed += __popc(listing_lanes[i]);
    }
    __syncthreads();
    return __reduce_add_sync(WARP, of_warp);
  }
};
