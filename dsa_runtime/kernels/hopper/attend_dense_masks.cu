// The masks of the dense chunk's rows: a bit for each position that a row has selected. A block takes a row at a time.
//
// Constants: WORDS, the 32-bit words of a mask; THREADS.
#include "common.cuh"

struct Shared {
  u32 mask[WORDS];
};

// `page_places` gives each of the chunk's pages its place in the request. `extent` begins with the range of rows.
extern "C" __global__ void __launch_bounds__(THREADS)
    attend_dense_masks_kernel(const int* extent, const int* selection, i64 rows, i64 k, const int* page_places,
                              u32* masks) {
  Shared& shared = shared_memory<Shared>();
  begin();
  const int first_row = extent[0];
  const int end_row = extent[1];
  for (i64 row = blockIdx.x; row < rows; row += gridDim.x) {
    const int places = first_row <= row && row < end_row ? k : 0;
    for (int word = threadIdx.x; word < WORDS; word += THREADS) shared.mask[word] = 0;
    __syncthreads();
    UNROLL_4 for (int place = threadIdx.x; place < places; place += THREADS) {
      const int slot = selection[row * k + place];
      if (slot < 0) continue;
      const u32 position = page_places[slot / PAGE] * PAGE + slot % PAGE;
      if (position < 32 * WORDS) atomicOr(&shared.mask[position / 32], 1u << position % 32);
    }
    __syncthreads();
    for (int word = threadIdx.x; word < WORDS; word += THREADS) masks[row * WORDS + word] = shared.mask[word];
  }
}
