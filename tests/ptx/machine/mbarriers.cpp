// Barriers in shared memory, which count arrivals and bytes.
#include "machine.hpp"

constexpr int MBARRIER_LIMIT = 1 << 20;  // of a count of arrivals or bytes

void MBarrier::update(int arrivals, int64_t more_bytes) {
  pending -= arrivals, bytes += more_bytes;
  if (pending < 0)
    fail(RACE, "an mbarrier that expects %d arrivals gets more in one phase", expected);
  if (std::abs(bytes) >= MBARRIER_LIMIT) fail(ILLEGAL_USE, "an mbarrier expects %ld bytes", bytes);
  if (!pending && !bytes) phase++, pending = expected;
}

MBarrier& Block::mbarrier(uint32_t offset) {
  auto found = mbarriers.find(offset);
  if (found == mbarriers.end())
    fail(RACE, "no mbarrier is initialized at shared byte %d of block %u",
         int(offset - SHARED_START), rank);
  return found->second;
}

void Block::send(std::vector<Piece> pieces, uint32_t mbarrier_offset) {
  MBarrier& barrier = mbarrier(mbarrier_offset);
  for (const Piece& piece : pieces) begin_async_write(piece);
  barrier.in_flight.push_back([this, &barrier, pieces = std::move(pieces)] {
    int64_t bytes = 0;
    for (const Piece& piece : pieces) land(piece), bytes += piece.size;
    barrier.update(0, -bytes);
  });
  cluster.grid.progress++;
}

static MBarrier& mbarrier_at(Warp& warp, Space space, const Operand& at, int lane) {
  auto [block, offset] = warp.find_shared(space, warp.address(at, lane));
  return block.mbarrier(offset);
}

static Action initialize(Instruction& in, Space space) {
  return [=, at = in.operands[0], count = in.slot(1)](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      auto [block, offset] = warp.find_shared(space, warp.address(at, lane));
      check_alignment(offset, sizeof(Word));
      block.reach(offset, sizeof(Word), READ);
      int expected = int(warp[count][lane]);
      if (expected < 1 || expected >= MBARRIER_LIMIT)
        fail(ILLEGAL_USE, "an mbarrier for %d arrivals", expected);
      block.mbarriers[offset] = {expected, expected};
    }
  };
}

static Action arrive_at_mbarrier(Instruction& in, Space space, bool drops) {
  bool expects_bytes = in.take("expect_tx");
  in.take("noComplete");
  int first = !in.operands[0].is_address, state = in.slot(0);
  int amount = in.count() > first + 1 ? in.slot(first + 1) : Instruction::NONE;
  return [=, at = in.operands[first]](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      MBarrier& barrier = mbarrier_at(warp, space, at, lane);
      int given = amount == Instruction::NONE ? 1 : int(warp[amount][lane]);
      int arrivals = expects_bytes ? 1 : given;
      if (first) warp[state][lane] = barrier.phase;
      if (drops) barrier.expected -= arrivals;
      barrier.update(arrivals, expects_bytes ? given : 0);
    }
    warp.grid.progress++;
  };
}

static Action test_phase(Instruction& in, Space space) {
  in.take("parity");  // The state that an arrival returns is its phase, so both are read alike.
  return [=, to = in.slot(0), at = in.operands[1], phase = in.slot(2)](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      MBarrier& barrier = mbarrier_at(warp, space, at, lane);
      auto has_passed = [&] { return (barrier.phase ^ warp[phase][lane]) & 1; };
      while (!has_passed() && !barrier.in_flight.empty()) {
        barrier.in_flight.front()();
        barrier.in_flight.erase(barrier.in_flight.begin());
        warp.grid.progress++;
      }
      if (!(warp[to][lane] = has_passed())) warp.step = Warp::YIELD;
    }
  };
}

Action decode_mbarrier(Instruction& in) {
  if (in.name != "mbarrier") return {};
  Space space = take_space(in);
  in.take("b64"), ignore_ordering(in);
  if (in.take("init")) return initialize(in, space);
  if (int drops = in.choose({"arrive", "arrive_drop"}); drops >= 0)
    return arrive_at_mbarrier(in, space, drops);
  if (in.choose({"try_wait", "test_wait"}) >= 0) return test_phase(in, space);
  Operand at = in.operands[0];
  if (in.take("inval"))
    return [=](Warp& warp, Mask lanes) {
      FOR_LANES(lane, lanes)
        warp.block.mbarriers.erase(warp.find_shared(space, warp.address(at, lane)).offset);
    };
  int completes = in.choose({"expect_tx", "complete_tx"});
  if (completes == Instruction::NONE) return {};
  return [=, bytes = in.slot(1)](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes)
      mbarrier_at(warp, space, at, lane).update(0, int(warp[bytes][lane]) * (completes ? -1 : 1));
    warp.grid.progress++;
  };
}
