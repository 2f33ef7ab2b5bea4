// Runs one warp. Lanes that branch apart go on as paths, the earliest in the program first.
#include "machine.hpp"

constexpr int JUMPS_IN_A_TURN = 1 << 12;

static Mask lanes_that_run(Warp& warp, const Instruction& in, Mask lanes) {
  if (in.guard == Instruction::NONE) return lanes;
  Mask holds = 0;
  for (int lane = 0; lane < LANES; lane++) holds |= Mask(warp[in.guard][lane] & 1) << lane;
  return lanes & (in.is_guard_negated ? ~holds : holds);
}

static Mask lanes_needed(Warp& warp, const Instruction& in, Mask lanes) {
  if (in.members == Instruction::WHOLE_WARP) return warp.running;
  Mask needed = 0;
  FOR_LANES(lane, lanes) {
    Mask members = Mask(warp[in.members][lane]);
    if (!(members >> lane & 1)) fail(ILLEGAL_USE, "lane %u is not in its mask, %#x", lane, members);
    needed |= members;
  }
  return needed & warp.running;
}

static void add_path(Warp& warp, Warp::Path path) {
  if (!path.lanes) return;
  auto next = std::find_if(warp.paths.begin(), warp.paths.end(),
                           [&](const Warp::Path& each) { return each.place >= path.place; });
  if (next == warp.paths.end() || next->place != path.place) warp.paths.insert(next, path);
  else next->lanes |= path.lanes, next->is_waiting = false;
}

// Until the path waits, ends, splits or meets another.
static void follow(Warp& warp, Warp::Path path, int& jumps) {
  const Instruction* instructions = warp.grid.program.instructions.data();
  auto [place, lanes, _] = path;
  int meeting = -1;
  for (const Warp::Path& other : warp.paths)
    if (other.place > place && meeting < 0) meeting = other.place;
  for (; place != meeting; place++) {
    const Instruction& in = instructions[place];
    Mask active = lanes_that_run(warp, in, lanes);
    if (!active) continue;
    warp.line = in.line;
    if (in.members != Instruction::NONE && lanes_needed(warp, in, active) & ~lanes)
      return add_path(warp, {place, lanes, true});
    if (warp.wgmma_issued > warp.wgmma_done && !in.is_wgmma) warp.check_wgmma_registers(in);
    in.run(warp, active);
    if (warp.step == Warp::NEXT) continue;
    switch (std::exchange(warp.step, Warp::NEXT)) {
      case Warp::RETRY: return add_path(warp, {place, lanes, true});
      case Warp::YIELD: return add_path(warp, {place + 1, lanes, true});
      case Warp::EXIT: warp.running &= ~active, warp.grid.progress++; break;
      default: add_path(warp, {warp.target, active}), jumps++;
    }
    return add_path(warp, {place + 1, lanes & ~active});
  }
  add_path(warp, {place, lanes});
}

// A warp goes as far as it can alone, so that a missing barrier lets it run ahead of the others.
void Warp::take_turn() {
  for (Path& path : paths) path.is_waiting = false;
  for (int jumps = 0; jumps < JUMPS_IN_A_TURN;) {
    auto next =
        std::find_if(paths.begin(), paths.end(), [](Path& each) { return !each.is_waiting; });
    if (next == paths.end()) return;
    Path path = *next;
    paths.erase(next);
    follow(*this, path, jumps);
  }
  grid.progress++;  // A loop that never ends is left to the time limit.
}
