// The sum of a row over the ranks of one host, then what `norm.cu` does with it. A block has one row at a time.
//
// Ranks write into each other's inboxes, and each thread waits for its own 16 bytes to stop being EMPTY. It empties
// them again once it has read them. Each row has two sets of slots, which its calls use in turn. Two are enough: no
// rank ends a call before all have begun it, and so have emptied the set that the next call uses.
//
// Constants: WIDTH, RANKS, and MAX_ROWS. An inbox is uint4 [2, MAX_ROWS, RANKS, THREADS], by sender.
#include "norm.cuh"

constexpr u32 EMPTY = 0xFFFFFFFF;  // a pair of NaNs, so a sum that was given up on is NaN
constexpr u32 OTHER_NAN = 0x7FFF7FFF;
constexpr int POLLS_BETWEEN_CHECKS = 2048;  // about a millisecond

struct Shared {
  float squares[32];
  uint4* inboxes[RANKS];
};

INLINE void store_for_peer(uint4* at, uint4 v) {
  asm volatile("st.relaxed.sys.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

INLINE uint4 load_from_peer(const uint4* at) {
  uint4 v;
  asm volatile("ld.relaxed.sys.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(at)
               : "memory");
  return v;
}

// Only single words are sure to arrive whole.
INLINE bool has_arrived(uint4 v) { return v.x != EMPTY && v.y != EMPTY && v.z != EMPTY && v.w != EMPTY; }

INLINE uint4 never_empty(uint4 v) {
  const auto word = [](u32 pair) { return pair == EMPTY ? OTHER_NAN : pair; };
  return {word(v.x), word(v.y), word(v.z), word(v.w)};
}

// Ends a wait after a time, or once `failed` is set. That word is in the host's memory, which is slow to read.
struct Deadline {
  volatile u32* failed;
  i64 timeout_ns;
  i64 start_ns = 0;
  u32 polls = 0;

  INLINE bool has_passed() {
    if (++polls % POLLS_BETWEEN_CHECKS) return false;
    i64 now_ns;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now_ns));
    if (!start_ns) start_ns = now_ns;
    if (now_ns - start_ns > timeout_ns) *failed = 1;
    return *failed;
  }
};

// In float32, from rank 0 to the last. `slots` is this thread's place in rank 0's slot.
INLINE uint4 receive_and_sum(uint4* slots, int rank, uint4 local_share, Deadline deadline) {
  uint4 shares[RANKS];
  bool complete;
  do {
    complete = true;
    UNROLL for (int r = 0; r < RANKS; ++r) shares[r] = r == rank ? local_share : load_from_peer(slots + r * THREADS);
    UNROLL for (int r = 0; r < RANKS; ++r) complete &= has_arrived(shares[r]);
  } while (!complete && !deadline.has_passed());

  Piece sum = {};
  UNROLL for (int r = 0; r < RANKS; ++r) {
    if (r != rank) store_for_peer(slots + r * THREADS, {EMPTY, EMPTY, EMPTY, EMPTY});
    UNROLL for (int i = 0; i < 8; ++i) sum.v[i] += Piece::from_bf16(shares[r]).v[i];
  }
  return never_empty(sum.to_bf16());
}

INLINE uint4 receive(uint4* slot, Deadline deadline) {
  uint4 received;
  do received = load_from_peer(slot);
  while (!has_arrived(received) && !deadline.has_passed());
  store_for_peer(slot, {EMPTY, EMPTY, EMPTY, EMPTY});
  return received;
}

// In one shot, every rank gets all shares of a row. In two, one rank does, and sends the sum back. The bits are equal.
// Without `gains`, `total` is the plain sum and nothing else is written.
extern "C" __global__ void __launch_bounds__(THREADS)
    all_reduce_kernel(const uint4* shares, i64 rows, i64 rank, i64 two_shot, uint4* const* inboxes, u32* turns,
                      u32* failed, i64 timeout_ns, const uint4* residual, const float* gains, float eps, uint4* out,
                      uint4* total, uint2* values, float* scales) {
  Shared& shared = shared_memory<Shared>();
  const Piece gain = gains ? Piece::load(gains + 8 * threadIdx.x) : Piece{};
  if (threadIdx.x < RANKS) shared.inboxes[threadIdx.x] = inboxes[threadIdx.x];
  __syncthreads();
  begin();

  // The grid is small enough to be resident, so no block waits for one that has yet to start.
  ROLLED for (int row = blockIdx.x; row < rows; row += gridDim.x) {
    const int at = row * THREADS + threadIdx.x;
    const u32 turn = turns[row];
    const uint4 local_share = never_empty(shares[at]);
    const uint4 other = gains ? residual[at] : uint4{};
    const int slots = (turn * MAX_ROWS + row) * RANKS * THREADS + threadIdx.x;
    const auto send = [&](int to, uint4 v) { store_for_peer(shared.inboxes[to] + slots + rank * THREADS, v); };
    const auto send_to_all = [&](uint4 v) {
      UNROLL for (int step = 1; step < RANKS; ++step) send((int(rank) + step) % RANKS, v);
    };

    uint4 sum;
    if (const int summer = row % RANKS; two_shot && summer != rank) {
      send(summer, local_share);
      sum = receive(shared.inboxes[rank] + slots + summer * THREADS, {failed, timeout_ns});
    } else {
      if (!two_shot) send_to_all(local_share);
      sum = receive_and_sum(shared.inboxes[rank] + slots, rank, local_share, {failed, timeout_ns});
      if (two_shot) send_to_all(sum);
    }
    __syncthreads();  // all have read the turn, and the last row's squares
    if (threadIdx.x == 0) turns[row] = turn ^ 1;

    if (!gains) {
      total[at] = sum;
      continue;
    }
    Piece x = Piece::from_bf16(sum);
    UNROLL for (int i = 0; i < 8; ++i) x.v[i] += Piece::from_bf16(other).v[i];
    x = Piece::from_bf16(total[at] = x.to_bf16());
    write_norm(shared.squares, x, gain, eps, at, out, values, scales);
  }
}
