// The union of the selections of a row group, for attend_wide.cu. A block takes one row group.
//
// It marks the pages that the rows touch, and numbers those. Each slot of them then gets a mask, with a bit for each
// octet of heads that attends to it. The union lists slot << 8 | mask, with the pages in the order in which the rows
// first name them. So attention sums in the same order, whichever pages a request was given. A union's length is -1
// where the rows are to be attended one by one, because they share too few keys or exceed a limit here.
#include "common.cuh"

constexpr int THREADS = 1024, WARPS = THREADS / 32;
constexpr int CACHE_PAGES = 1 << 17;  // so that a slot and its mask fit an int
constexpr int TOUCHED_PAGES = 1216;   // so that two blocks share a multiprocessor
constexpr int WORDS = CACHE_PAGES / 32, WORDS_EACH = WORDS / THREADS;

struct alignas(16) Shared {
  u32 masks[TOUCHED_PAGES * PAGE / 4];  // a byte for each slot
  u32 touched[WORDS];                   // a bit for each page
  union {
    u16 touched_before[WORDS];
    u16 in_order[TOUCHED_PAGES];  // the pages' numbers, once the masks are set
  };
  int pages[TOUCHED_PAGES];
  int first_places[TOUCHED_PAGES];  // in the rows' selections, one after the other
  int sums[WARPS];
};

struct Sums {
  int before;  // over the earlier warps
  int total;
};

// Sums a value that each warp's last lane gives. It includes a barrier at each end.
INLINE Sums sum_warps(Shared& shared, int value) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  __syncthreads();
  if (lane == 31) shared.sums[warp] = value;
  __syncthreads();
  const int of_warp = shared.sums[lane];
  return {__reduce_add_sync(WARP, lane < warp ? of_warp : 0), __reduce_add_sync(WARP, of_warp)};
}

// Calls use(row, place, slot, is_new_page) for each selected slot. The first of a run of slots in one page is new.
template <class Use>
INLINE void for_each_slot(const int* selection, int rows, int k, Use use) {
  for (int start = 0; start < k; start += THREADS) {
    const int place = start + threadIdx.x;
    int slots[8];
    UNROLL for (int row = 0; row < 8; ++row) slots[row] = row < rows && place < k ? selection[row * k + place] : -1;
    UNROLL for (int row = 0; row < 8; ++row) {
      const int page = slots[row] >> 6, previous_page = __shfl_up_sync(WARP, page, 1);
      if (slots[row] >= 0) use(row, place, slots[row], threadIdx.x % 32 == 0 || page != previous_page);
    }
  }
}

// A union is kept if it has at most `most_share` of the keys that its rows have one by one, and so fits `capacity`.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attend_union_kernel(const int* selection, int* unions, int* lengths, i64 rows, i64 k, i64 group_rows,
                        i64 row_octets, i64 capacity, float most_share) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const i64 first_row = blockIdx.x * group_rows;
  const int own_rows = min(group_rows, rows - first_row);
  selection += first_row * k;
  unions += blockIdx.x * capacity;
  auto finish = [&](int length) {
    for (int i = max(length, 0) + threadIdx.x; i < capacity; i += THREADS) unions[i] = 0;
    if (threadIdx.x == 0) lengths[blockIdx.x] = length;
  };
  UNROLL for (int i = 0; i < WORDS_EACH; ++i) shared.touched[i * THREADS + threadIdx.x] = 0;
  __syncthreads();
  begin();

  // Step 1: mark the pages, and count the rows' keys.
  int own_keys = 0;
  bool is_beyond = false;
  for_each_slot(selection, own_rows, k, [&](int, int, int slot, bool is_new_page) {
    const u32 page = slot / PAGE;
    ++own_keys;
    if (page >= CACHE_PAGES)
      is_beyond = true;
    else if (is_new_page)
      atomicOr(&shared.touched[page / 32], 1u << page % 32);
  });
  if (__syncthreads_or(is_beyond)) return finish(-1);
  const int keys = sum_warps(shared, __reduce_add_sync(WARP, own_keys)).total;

  // Step 2: number the touched pages, and clear their masks.
  int own_pages = 0;
  UNROLL for (int i = 0; i < WORDS_EACH; ++i) own_pages += __popc(shared.touched[WORDS_EACH * threadIdx.x + i]);
  const int pages_so_far = running_sum(own_pages);
  const Sums pages = sum_warps(shared, pages_so_far);
  if (pages.total > TOUCHED_PAGES) return finish(-1);
  int before = pages.before + pages_so_far - own_pages;
  UNROLL for (int i = 0; i < WORDS_EACH; ++i) {
    shared.touched_before[WORDS_EACH * threadIdx.x + i] = before;
    before += __popc(shared.touched[WORDS_EACH * threadIdx.x + i]);
  }
  for (int i = threadIdx.x; i < pages.total * PAGE / 16; i += THREADS) reinterpret_cast<uint4*>(shared.masks)[i] = {};
  for (int i = threadIdx.x; i < pages.total; i += THREADS) shared.first_places[i] = own_rows * int(k);
  __syncthreads();

  // Step 3: set each row's bits in the masks of its slots.
  for_each_slot(selection, own_rows, k, [&](int row, int place, u32 slot, bool is_new_page) {
    const u32 page = slot / PAGE, earlier = (1u << page % 32) - 1;
    const int number = shared.touched_before[page / 32] + __popc(shared.touched[page / 32] & earlier);
    const u32 bits = (1u << row_octets) - 1 << row * int(row_octets);
    if (is_new_page) {
      shared.pages[number] = page;
      atomicMin(&shared.first_places[number], row * int(k) + place);
    }
    atomicOr(&shared.masks[(number * PAGE + slot % PAGE) / 4], bits << slot % 4 * 8);
  });
  __syncthreads();

  // Step 4: count the slots that have a mask.
  auto slots_in = [&](int word) { return __popc(__vcmpne4(shared.masks[word], 0)) / 8; };
  int own_slots = 0;
  for (int word = threadIdx.x; word < pages.total * PAGE / 4; word += THREADS) own_slots += slots_in(word);
  const int length = sum_warps(shared, __reduce_add_sync(WARP, own_slots)).total;
  if (length > most_share * keys || length > capacity) return finish(-1);

  // Step 5: put the pages in order.
  for (int number = threadIdx.x; number < pages.total; number += THREADS) {
    const int first_place = shared.first_places[number];
    int earlier = 0;
    for (int other = 0; other < pages.total; ++other) earlier += shared.first_places[other] < first_place;
    shared.in_order[earlier] = number;
  }
  __syncthreads();

  // Step 6: each warp counts the slots in a run of those pages, and then lists them.
  const u8* masks = reinterpret_cast<const u8*>(shared.masks);
  const int run = cdiv(pages.total, WARPS) * PAGE;
  const int start = warp * run, end = min(start + run, pages.total * PAGE);
  own_slots = 0;
  for (int i = start + 4 * lane; i < end; i += 4 * 32)
    own_slots += slots_in((shared.in_order[i / PAGE] * PAGE + i % PAGE) / 4);
  int written = sum_warps(shared, __reduce_add_sync(WARP, own_slots)).before;
  UNROLL_4 for (int i = start + lane; i < end; i += 32) {
    const int number = shared.in_order[i / PAGE];
    const int mask = masks[number * PAGE + i % PAGE], slot = shared.pages[number] * PAGE + i % PAGE;
    const u32 present = __ballot_sync(WARP, mask);
    if (mask) unions[written + __popc(present & (1u << lane) - 1)] = slot << 8 | mask;
    written += __popc(present);
  }
  finish(length);
}
