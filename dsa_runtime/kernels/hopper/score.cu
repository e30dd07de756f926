// Index scores of a tile of adjacent rows against every n-th page, so that the work stays even at any real length.
//
// Each page of keys is read once for all of the tile's rows, into the MMA's registers. Queries wait in shared memory,
// in chunks of 64 heads: two rows of 32, or one of 64.
//
// Where POOL tokens share a key, a page here is still 64 keys, which come in that many parts: the cache's pages.
//
// Constants: HEADS; CHUNKS, in a tile; BLOCKS, on a multiprocessor; ONCE, if no other tile reads the same pages; POOL;
// REQUEST_BYTES and LENGTH_BYTES, of those indices.
#include "cluster.cuh"
#include "mma.cuh"

constexpr int DIM = 128, PAGE_BYTES = PAGE * (DIM + 4), CHUNK_ROWS = 64 / HEADS;
constexpr int PART = PAGE / POOL, PART_BYTES = PAGE_BYTES / POOL;
static_assert(PART >= 16);            // a warp's keys lie in one part
constexpr int STAGES = ONCE ? 2 : 3;  // pages in shared memory

struct Shared {
  u8 queries[CHUNKS][64 * DIM];
  u8 pages[STAGES][PAGE_BYTES];
  int tile_pages[128];
  Mailbox mailboxes[STAGES];
};

// A lane's share of a page: 32 bytes of keys g and g + 8, as the operands of four steps.
INLINE void read_keys(uint4 (&operands)[4], const u8* page) {
  const int key = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, odd = key % 2;
  const uint4* chunks =
      reinterpret_cast<const uint4*>(page + key / PART * PART_BYTES + key % PART * DIM) + threadIdx.x % 4;
  // Adjacent keys take their halves in opposite order, which keeps them in different banks.
  const uint4 upper[2] = {chunks[4 * odd], chunks[4 - 4 * odd]},
              lower[2] = {chunks[64 + 4 * odd], chunks[68 - 4 * odd]};
  UNROLL for (int half = 0; half < 2; ++half) {
    const uint4 a = odd ? upper[1 - half] : upper[half], b = odd ? lower[1 - half] : lower[half];
    operands[2 * half] = {a.x, b.x, a.y, b.y}, operands[2 * half + 1] = {a.z, b.z, a.w, b.w};
  }
}

// Two permutations save all but one shuffle. A query's words are ordered as `read_keys` takes them. And the heads are
// ordered so that lane t of each four gets the results of heads 16 t to 16 t + 15.
INLINE void stage(u8 (&chunk)[64 * DIM], const u8* queries, int count) {
  const int column = threadIdx.x / 2, half = threadIdx.x % 2, head = column % 8 / 2 * 16 + column / 8 * 2 + column % 2;
  uint4 v[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    v[i] = head < count ? reinterpret_cast<const uint4*>(queries + head * DIM)[4 * half + i] : uint4{};
  }
  auto at = [&](int i) -> uint4& { return *reinterpret_cast<uint4*>(&chunk[swizzle(column, 4 * half + i)]); };
  at(0) = {v[0].x, v[1].x, v[2].x, v[3].x}, at(1) = {v[0].y, v[1].y, v[2].y, v[3].y};
  at(2) = {v[0].z, v[1].z, v[2].z, v[3].z}, at(3) = {v[0].w, v[1].w, v[2].w, v[3].w};
}

// Twice the score of this lane's key. x + |x| is twice relu(x), runs at the full rate, and keeps a NaN.
INLINE float sum_heads(const float4 (&dots)[8], const float2 (&gates)[8]) {
  float upper = 0, lower = 0;
  UNROLL for (int j = 0; j < 8; ++j) {
    const float4 d = dots[j];
    upper += (d.x + fabsf(d.x)) * gates[j].x, lower += (d.z + fabsf(d.z)) * gates[j].x;
    upper += (d.y + fabsf(d.y)) * gates[j].y, lower += (d.w + fabsf(d.w)) * gates[j].y;
  }
  const bool odd = threadIdx.x % 2;
  const float sum = (odd ? lower : upper) + __shfl_xor_sync(WARP, odd ? upper : lower, 1);
  return HEADS == 32 ? sum : sum + __shfl_xor_sync(WARP, sum, 2);
}

// A block takes every `splits`-th page of a tile.
struct Share {
  int tile, split, splits;
};

// Deals the blocks out by the tiles' real lengths, so that one long request does not hold up a batch. Thread i knows
// the pages of tile i. There are more blocks than tiles, and some may be left without one.
INLINE Share balance(Shared& shared, int tiles, int own_pages) {
  shared.tile_pages[threadIdx.x] = threadIdx.x < tiles ? own_pages : 0;
  __syncthreads();
  const int first = threadIdx.x % 32 * 4;
  int pages[4], blocks[4], total = 0, lane_blocks = 0;
  UNROLL for (int i = 0; i < 4; ++i) total += pages[i] = shared.tile_pages[first + i];
  const float per_page = __fdividef(gridDim.x - tiles, __reduce_add_sync(WARP, total) + 1);
  UNROLL for (int i = 0; i < 4; ++i) lane_blocks += blocks[i] = min(int(pages[i] * per_page) + 1, pages[i]);
  Share found = {-1, 0, 0};
  int split = blockIdx.x - (running_sum(lane_blocks) - lane_blocks);
  UNROLL for (int i = 0; i < 4; split -= blocks[i++]) if (0 <= split && split < blocks[i])
      found = {first + i, split, blocks[i]};
  return {__reduce_max_sync(WARP, found.tile), __reduce_max_sync(WARP, found.split),
          __reduce_max_sync(WARP, found.splits)};
}

extern "C" __global__ void __launch_bounds__(128, BLOCKS)
    score_kernel(const u8* queries, const float* all_gates, const u8* cache, const int* page_table, i64 table_stride,
                 const Index<REQUEST_BYTES>* requests, const Index<LENGTH_BYTES>* prefix, const u64* ancestors,
                 float* scores, i64 width, i64 rows, i64 tile_rows, i64 tile_count, i64 table_rows, i64 cache_pages) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, t = lane % 4, own_key = 16 * warp + lane / 4 + t % 2 * 8;
  const int tiles = tile_count, own_row = HEADS == 32 ? t / 2 : 0;
  Share share = {int(blockIdx.x % tiles), int(blockIdx.x / tiles), int(gridDim.x / tiles)};
  if (threadIdx.x < STAGES) shared.mailboxes[threadIdx.x].open();
  // Prefetch the first pages while the previous kernel runs. It may yet write what is read here, so none is trusted.
  if (const int index = (share.split + threadIdx.x / POOL * share.splits) * POOL + threadIdx.x % POOL;
      threadIdx.x < 2 * POOL) {
    const u32 request = __ldcg(requests[share.tile * tile_rows].words),
              length = min(__ldcg(prefix[share.tile * tile_rows].words) / POOL, int(width));
    if (request < table_rows && index < table_stride && index * PART < length) {
      const u32 page = __ldcg(page_table + request * table_stride + index);
      if (page < cache_pages) prefetch(cache + i64(page) * PART_BYTES, PART_BYTES);
    }
  }
  begin();

  // Step 1: with few tiles, deal the blocks out among them by their real lengths.
  if (1 < tiles && tiles <= 128) {
    int longest = 0;
    UNROLL for (int i = 0; i < CHUNKS * CHUNK_ROWS; ++i) {
      const int row = min(int(threadIdx.x * tile_rows) + min(i, int(tile_rows) - 1), int(rows) - 1);
      longest = max(longest, int(prefix[row]));
    }
    share = balance(shared, tiles, cdiv(min(longest / POOL, int(width)), PAGE) + (ancestors != nullptr));
    if (share.tile < 0) return;
  }
  const i64 first = share.tile * tile_rows;
  const int count = min(tile_rows, rows - first), split = share.split, splits = share.splits;

  // Lane i speaks for row i.
  int waiting = -1, length = 0;
  if (lane < count) {
    waiting = requests[first + lane];
    length = min(extent(prefix[first + lane] / POOL, ancestors ? ancestors[first + lane] : 0), int(width));
  }
  // Step 2: the tile's gates go to registers, and its queries to shared memory.
  float2 gates[CHUNKS][8];
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const float4* chunk_gates = reinterpret_cast<const float4*>(all_gates + first * HEADS + 64 * chunk + 16 * t);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float4 four = chunk * CHUNK_ROWS + own_row < count ? chunk_gates[i] : float4{};
      gates[chunk][2 * i] = {four.x, four.y}, gates[chunk][2 * i + 1] = {four.z, four.w};
    }
    stage(shared.queries[chunk], queries + (first * HEADS + 64 * chunk) * DIM, count * HEADS - 64 * chunk);
  }
  fence_async();
  __syncthreads();

  // Step 3: score this block's pages, one request at a time.
  u32 done = 0;  // pages
  // More than once only where a tile straddles requests.
  for (int request; (request = __reduce_max_sync(WARP, waiting)) >= 0; waiting = waiting == request ? -1 : waiting) {
    const int parts = cdiv(__reduce_max_sync(WARP, waiting == request ? length : 0), PART), pages = cdiv(parts, POOL);
    const u32 own_rows = __ballot_sync(WARP, waiting == request) >> own_row;
    const u32 written = HEADS == 32 || t < 2 ? own_rows : 0;
    for (int start = split; start < pages; start += 32 * splits) {
      // Lane i looks up the i-th of the next pages.
      const int steps = min(cdiv(pages - start, splits), 32);
      int own_parts[POOL];
      UNROLL for (int i = 0; i < POOL; ++i) {
        const int part = (start + lane * splits) * POOL + i;
        own_parts[i] = lane < steps ? page_table[request * table_stride + (i ? min(part, parts - 1) : part)] : 0;
      }
      auto fetch = [&](u32 turn) {
        if (warp > 0 || lane >= steps) return;
        Mailbox& mailbox = shared.mailboxes[turn % STAGES];
        mailbox.expect(PAGE_BYTES);
        UNROLL for (int i = 0; i < POOL; ++i) {
          u8* target = shared.pages[turn % STAGES] + i * PART_BYTES;
          const u8* source = cache + i64(own_parts[i]) * PART_BYTES;
          ONCE ? mailbox.stream(target, source, PART_BYTES) : mailbox.fetch(target, source, PART_BYTES);
        }
      };
      if (lane < STAGES) fetch(done + lane);
      float* out = scores + (first + own_row) * width + start * PAGE + own_key;
      for (int step = 0; step < steps; ++step, ++done, out += splits * PAGE) {
        // Wait for a page, take its keys into registers, and hand its stage to a later page.
        shared.mailboxes[done % STAGES].await(done / STAGES);
        uint4 keys[4];
        read_keys(keys, shared.pages[done % STAGES]);
        const u8* scales = shared.pages[done % STAGES] + own_key / PART * PART_BYTES + PART * DIM;
        const float scale = 0.5f * reinterpret_cast<const float*>(scales)[own_key % PART];
        fence_async();
        __syncthreads();
        if (lane == step + STAGES) fetch(done);

        // Multiply the keys by each chunk of queries, and sum the heads under their gates.
        float4 dots[2][8];  // one chunk's are summed while the next one's are computed
        auto multiply = [&](int chunk) {
          begin_wgmma();
          UNROLL for (int i = 0; i < 4; ++i) {
            wgmma_e4m3(dots[chunk % 2], keys[i], describe(shared.queries[chunk]) + 2 * i, i > 0);
          }
          commit_wgmma();
        };
        multiply(0);
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
          if (chunk + 1 < CHUNKS)
            multiply(chunk + 1), await_wgmma<1>();
          else
            await_wgmma<0>();
          pin(dots[chunk % 2]);
          const float score = sum_heads(dots[chunk % 2], gates[chunk]) * scale;
          if (written >> chunk * CHUNK_ROWS & 1) out[chunk * CHUNK_ROWS * width] = score;
        }
      }
    }
  }
}
