// How the blocks of a cluster that split a tile's inputs add up their products, in a fixed order.
//
// `Shared` has `parts`, by sender and then by octet, and the mailbox `parts_arrived`. Constants: SPLITS, TILE_ROWS.
#pragma once
#include "cluster.cuh"

constexpr int OCTETS = TILE_ROWS / 8;
constexpr int OWN_OCTETS = (OCTETS + SPLITS - 1) / SPLITS;  // block r sums octets r, r + SPLITS and so on

// Sends each octet to the block that sums it, and waits for this block's own.
template <class Shared>
INLINE void exchange_parts(Shared& shared, int split, const float4 (&totals)[OCTETS]) {
  cluster_wait();  // the others' mailboxes are open
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    const float4& place = shared.parts[split * OWN_OCTETS + octet / SPLITS][threadIdx.x];
    shared.parts_arrived.send(octet % SPLITS, place, totals[octet]);
  }
  shared.parts_arrived.await_cluster();
}

template <class Shared>
INLINE float4 sum_parts(const Shared& shared, int own_octet) {
  float4 total = {};
  UNROLL for (int sender = 0; sender < SPLITS; ++sender) {
    const float4 part = shared.parts[sender * OWN_OCTETS + own_octet][threadIdx.x];
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }
  return total;
}
