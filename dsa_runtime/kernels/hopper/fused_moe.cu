// A whole mixture of experts for at most eight rows: the router, the routing, both GEMMs and the weighted sum.
//
// Each block takes an equal slice of every chosen expert, so all load the same bytes and end together. One warp streams
// the slices, one sends this block's results to the others, and the rest multiply. The blocks wait for each other's
// scores and activations, so all BLOCKS must fit on the GPU at once. The weights keep arriving meanwhile.
#include "moe_down.cuh"
#include "moe_gate_up.cuh"
#include "moe_router.cuh"

constexpr int LOADER = WARPS;  // the warps after those that multiply
constexpr int SENDER = WARPS + 1;
constexpr int THREADS = MULTIPLIERS + 64;

// A `__syncthreads` that each role may call from its own code.
INLINE void meet() { asm volatile("barrier.sync 2, %0;" ::"n"(THREADS) : "memory"); }

// All warps meet at each of these points.
INLINE void await_barriers() { meet(); }
INLINE void await_logits() { meet(); }
INLINE void await_routes() { meet(); }
INLINE void await_list() { meet(); }

INLINE u32 earlier_launches(const Exchange* exchange) { return read(&exchange->launches); }

// A warp opens only one barrier at a time, so all share the work.
INLINE void open_barriers(Shared& shared, int own_warp) {
  if (!is_elected()) return;
  if (own_warp < SLOTS) {
    shared.ring.filled[own_warp].open(1);
    shared.ring.emptied[own_warp].open(WARPS);
  }
  ROLLED for (int place = own_warp; place < MOST_LISTED; place += WARPS) shared.multiplied[place].open(WARPS);
}

INLINE void run_loader(Shared& shared, Stacks stacks, const u16* router, const float* bias, int rows) {
  if (is_elected()) {
    shared.router_arrived.open(1);
    load_router(shared, router, bias, rows);
  }
  await_barriers();
  Loader loader = {shared, stacks};
  if (is_elected()) loader.load_shared_expert();
  begin();
  await_logits();
  await_routes();
  list_experts(shared);
  await_list();
  if (is_elected()) loader.load_the_rest();
}

INLINE void run_sender(Shared& shared, Exchange* exchange, int rows, float limit) {
  ROLLED for (int expert = lane(); expert <= EXPERTS; expert += 32) shared.choosers[expert].all = Choosers::NONE;
  await_barriers();
  begin();

  const u32 launches = earlier_launches(exchange);
  await_logits();
  send_scores(shared, exchange->buffers[launches % 2], rows);
  await_routes();
  clear(exchange->buffers[1 - launches % 2]);
  await_list();
  send_activations(shared, exchange->buffers[launches % 2], limit);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fused_moe_kernel(const u16* plain, const u16* router, const float* bias, const u8* x, const float* x_scales,
                     const u8* gate_up, const float* gate_up_scales, const u8* down, const float* down_scales,
                     Exchange* exchange, u16* out, i64 rows, float route_scale, float limit) {
  Shared& shared = shared_memory<Shared>();
  const Stacks stacks = {gate_up, gate_up_scales, down, down_scales};
  const int own_warp = uniform(warp());
  if (own_warp == LOADER) return run_loader(shared, stacks, router, bias, rows);
  if (own_warp == SENDER) return run_sender(shared, exchange, rows, limit);

  open_barriers(shared, own_warp);
  if (own_warp < SLOTS) zero_totals(shared, own_warp);
  await_barriers();
  begin();

  // Step 1: route the rows, one in each warp.
  static_assert(ROWS <= WARPS);
  const u32 launches = earlier_launches(exchange);
  const Messages& messages = exchange->buffers[launches % 2];
  compute_logits(shared, plain, rows);
  await_logits();
  RowInputs inputs;
  inputs.load(x, x_scales, rows);
  if (own_warp < rows) route_row(shared, messages, stacks, own_warp, route_scale);
  await_routes();
  await_list();

  // Step 2: the two GEMMs.
  multiply_gate_ups(shared, inputs);
  if (own_warp < SLOTS) multiply_downs(shared, messages, own_warp);
  sync_first<MULTIPLIERS>();
  store_outputs(shared, out, rows);

  // Every block has sent activations, so it has read the count.
  if (blockIdx.x == 0 && threadIdx.x == 0) exchange->launches = launches + 1;
}
