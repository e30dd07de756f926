// The warpgroup of attend_wide.cu that goes through the block's stretches, and copies their keys to shared memory as
// they lie in the cache. The other roles learn of the stretches from its notes.
#pragma once
#include "attend_prepare.cuh"

// A list of keys for each row, or with UNION for each row group.
struct KeyLists {
  const int* entries;
  int capacity;
  const int* lengths;  // with UNION

  INLINE const int* of(int group) const { return entries + i64(group) * capacity; }
  INLINE int length(int group) const { return UNION ? uniform(lengths[group]) : capacity; }
};

// What a launch works on.
struct Inputs {
  Queries queries;
  const u8* cache;
  KeyLists lists;
  Jobs jobs;
  Schedule schedule;
};

constexpr int NO_KEY = UNION ? 0 : -1;  // the entry of an empty place

INLINE int slot_of(int entry) { return UNION ? entry >> 8 : entry; }
INLINE bool is_key(int entry) { return UNION ? entry & 255 : entry >= 0; }

INLINE int mask_of(int entry) {
  if (UNION) return entry & 255;
  return is_key(entry) ? 255 : 0;
}

// A list's tiles up to the last that has a key. A short context leaves most of a selection empty.
INLINE int count_tiles(Shared& shared, const int* list, int length) {
  if (UNION) return cdiv(length, KEYS);  // it has no gaps
  constexpr int AT_ONCE = 16;
  const int thread = here(threadIdx.x) % 128;
  int end = 0;
  ROLLED for (int first = 0; first < length; first += AT_ONCE * 128) {
    const int start = first + thread;
    int entries[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) entries[i] = start + 128 * i < length ? list[start + 128 * i] : NO_KEY;
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      if (is_key(entries[i])) end = start + 128 * i + 1;
    }
  }
  const int tiles = cdiv(__reduce_max_sync(WARP, end), KEYS);
  FetcherBarrier::sync();  // all have read the last count
  if (thread % 32 == 0) shared.tiles[thread / 32] = tiles;
  FetcherBarrier::sync();
  return __reduce_max_sync(WARP, shared.tiles[thread % 4]);
}

// Lanes 0 to 15 of each warp take a key of a tile each, four of every slab.
INLINE int place_in_tile(int warp, u32 lane) { return lane % 16 / 4 * 16 + 4 * warp + lane % 4; }

// Fetches each slab as soon as it is free. An empty place keeps what it held, and the scorer masks that.
INLINE void fetch_tile(const Turn& turn, const u8* cache, int entry, int warp, u32 lane, const Progress& progress) {
  const u32 place = place_in_tile(warp, lane);
  Signal& fetched = turn.stage().fetched;
  const u32 present = __ballot_sync(WARP, is_key(entry)) & 0xFFFF;
  const u8* source = cache + i64(slot_of(entry)) * SLOT_BYTES;
  UNROLL for (int slab = 0; slab < SLABS; ++slab) {
    turn.a_lap_earlier().await_added(slab);
    if (slab == 0 && is_elected()) fetched.expect_more(__popc(present) * SLOT_BYTES);
    __syncwarp();
    if (lane / 4 == slab && is_key(entry)) fetched.fetch(turn.stage().keys[place], source, SLOT_BYTES);
    __syncwarp();
  }
  KeyNotes& notes = turn.stage().notes;
  if (lane < 16) notes.masks[place / 16][place % 8][place / 8 % 2] = mask_of(entry);
  if (warp == 0 && lane == 0) notes.progress = progress;
  fetched.arrive();
}

// Starts a job's queries and the first 4,096 entries of its list on their way to L2.
INLINE void prefetch_job(const Inputs& inputs, int job) {
  inputs.queries.prefetch_job(inputs.jobs.vectors(job));
  const int place = here(threadIdx.x) % 128 * 32;
  prefetch_line(inputs.lists.of(inputs.jobs.group(job)) + min(place, inputs.lists.capacity - 1));
}

INLINE void run_fetcher(Shared& shared, const Inputs& inputs) {
  const int warp = uniform(threadIdx.x / 32 % 4);
  const u32 parts = inputs.schedule.parts;
  Turn turn = {&shared};
  Stretch stretch = inputs.schedule.stretch(0);
  for (int number = 1; stretch.job != NONE; ++number) {
    const Stretch next = inputs.schedule.stretch(number);
    const int group = inputs.jobs.group(stretch.job);
    const int* list = inputs.lists.of(group);
    const int length = inputs.lists.length(group);
    const u32 tiles = count_tiles(shared, list, length);
    const int first_tile = uniform(stretch.first_part * tiles / parts);
    const int end_tile = uniform(stretch.end_part * tiles / parts);
    const int last_tile = max(end_tile - 1, first_tile);
    // The blocks take turns at this, since they would otherwise all wait for memory together.
    const int prefetching_tile = max(last_tile - 4 - int(blockIdx.x % 16), first_tile);

    auto entry_in = [&](int tile, u32 lane) {
      const int place = tile * KEYS + place_in_tile(warp, lane);
      return tile < end_tile && place < length ? list[place] : NO_KEY;
    };
    const u32 lane = lane_here();
    int entry = entry_in(first_tile, lane);
    ROLLED for (int tile = first_tile; tile <= last_tile; ++tile) {
      const int next_entry = entry_in(tile + 1, lane);
      __syncwarp();
      Position position = tile < last_tile ? Position::INNER : Position::LAST;
      if (tile == end_tile) position = Position::EMPTY;
      fetch_tile(turn, inputs.cache, entry, warp, lane, {position, stretch.job, stretch.partial, next.job});
      entry = next_entry;
      turn = turn.next();
      if (tile == prefetching_tile && next.job != NONE) prefetch_job(inputs, next.job);
    }
    stretch = next;
  }
}
