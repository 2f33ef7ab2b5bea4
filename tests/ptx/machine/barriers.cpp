// A block's named barriers, and its cluster's barrier.
#include "machine.hpp"

void Block::release_barriers() {
  for (NamedBarrier& barrier : barriers) {
    if (!barrier.arrived ||
        barrier.arrived < (barrier.expected ? barrier.expected : LANES * running_warps))
      continue;
    for (Warp* warp : barrier.waiting)
      warp->is_released = true, warp->barrier_ayes = barrier.ayes,
      warp->barrier_noes = barrier.noes;
    barrier = {};
  }
}

static void arrive(Warp& warp, uint32_t id, int expected, bool waits, int ayes, int noes) {
  if (id >= warp.block.barriers.size() || expected % LANES)
    fail(ILLEGAL_USE, "barrier %u for %d threads: there are 16, for whole warps", id, expected);
  NamedBarrier& barrier = warp.block.barriers[id];
  auto count = [&](int given) { return given ? given : LANES * int(warp.block.warps.size()); };
  if (barrier.arrived && count(barrier.expected) != count(expected))
    fail(ILLEGAL_USE, "barrier %u is in use for %d threads, and this warp expects %d", id,
         count(barrier.expected), count(expected));
  barrier.expected = expected, barrier.arrived += LANES, barrier.ayes += ayes, barrier.noes += noes;
  if (waits) barrier.waiting.push_back(&warp);
  warp.is_at_barrier = waits, warp.is_released = false, warp.grid.progress++;
  warp.block.release_barriers();
}

static Action named_barrier(Instruction& in) {
  enum { SYNC, ARRIVE, REDUCE };
  int mode = in.choose({"sync", "arrive", "red"}), reduction = in.choose({"popc", "and", "or"});
  if (mode == Instruction::NONE) return {};
  in.take("cta"), in.take_type();
  int first = mode == REDUCE, to = in.slot(0), id = in.slot(first), vote = in.slot(in.count() - 1);
  int threads = in.count() == 2 + 2 * first ? in.slot(first + 1) : Instruction::NONE;
  return [=](Warp& warp, Mask lanes) {
    if (!warp.is_at_barrier) {
      int ayes = 0, expected = threads == Instruction::NONE ? 0 : int(warp.uniform(threads, lanes));
      if (mode == REDUCE)
        FOR_LANES(lane, lanes) ayes += warp[vote][lane] & 1;
      arrive(warp, warp.uniform(id, lanes), expected, mode != ARRIVE, ayes,
             std::popcount(lanes) - ayes);
      // The last to arrive would otherwise always be the first to leave.
      if (mode != ARRIVE) warp.step = Warp::RETRY;
      return;
    }
    if (!warp.is_released) return void(warp.step = Warp::RETRY);
    warp.is_at_barrier = false;
    if (mode != REDUCE) return;
    int result =
        std::array<int, 3>{warp.barrier_ayes, !warp.barrier_noes, warp.barrier_ayes > 0}[reduction];
    FOR_LANES(lane, lanes) warp[to][lane] = result;
  };
}

static Action cluster_barrier(Instruction& in) {
  ignore_ordering(in);
  if (in.take("arrive"))
    return [](Warp& warp, Mask) {
      if (warp.cluster_arrivals++ != warp.cluster_waits)
        fail(ILLEGAL_USE, "a second arrival at the cluster's barrier, with no wait between");
      warp.grid.progress++;
    };
  if (!in.take("wait")) return {};
  return [](Warp& warp, Mask) {
    for (auto& block : warp.block.cluster.blocks)
      for (auto& other : block->warps)
        if (other->running && other->cluster_arrivals <= warp.cluster_waits)
          return void(warp.step = Warp::RETRY);
    warp.cluster_waits++;
  };
}

Action decode_barrier(Instruction& in) {
  if (!in.is({"bar", "barrier"})) return {};
  in.take("aligned");
  in.members = Instruction::WHOLE_WARP;
  return in.take("cluster") ? cluster_barrier(in) : named_barrier(in);
}
