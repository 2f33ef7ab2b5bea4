// Branches, fences, and the instructions that manage a warp's or a grid's life.
#include "machine.hpp"

static Action stepping(Warp::Step step) {
  return [=](Warp& warp, Mask) { warp.step = step; };
}

// A warp that asks for more registers waits until others of its block have given them up.
static Action set_register_limit(Instruction& in) {
  in.ignore({"inc", "dec", "sync", "aligned", "u32"});
  in.members = Instruction::WHOLE_WARP;
  return [limit = in.slot(0)](Warp& warp, Mask lanes) {
    int more = int(warp.uniform(limit, lanes)) - warp.register_limit;
    if (more > warp.block.spare_registers) return void(warp.step = Warp::RETRY);
    warp.block.spare_registers -= more, warp.register_limit += more, warp.grid.progress++;
  };
}

static Action fence(Instruction& in) {
  bool orders_async = in.take("proxy") && in.take("async") && !in.take("global");
  in.modifiers.clear();
  return [=](Warp& warp, Mask) { warp.block.proxy_fences += orders_async; };
}

Action decode_control(Instruction& in) {
  if (in.is({"bra", "ret"})) in.take("uni");
  if (in.name == "bra")
    return [target = int(in.operands[0].offset)](Warp& warp, Mask) {
      warp.step = Warp::JUMP, warp.target = target;
    };
  if (in.is({"ret", "exit"})) return stepping(Warp::EXIT);
  if (in.name == "nanosleep" && in.take("u32")) return stepping(Warp::YIELD);
  if (in.name == "trap") return [](Warp&, Mask) { fail(ILLEGAL_USE, "the kernel trapped"); };
  if (in.is({"fence", "membar"})) return fence(in);
  if (in.name == "setmaxnreg") return set_register_limit(in);
  if (in.name == "griddepcontrol") {
    bool waits = in.choose({"launch_dependents", "wait"}) == 1;
    return [=](Warp& warp, Mask) { warp.block.has_waited_for_prior_grid |= waits; };
  }
  return {};
}
