// cp.async and st.async. The bytes land as late as they may: when a thread waits for them.
#include "machine.hpp"

// Those of a lane's copies that are in its first `groups`, and were issued by `serial`.
static void land_copies(Warp& warp, int lane, Word groups, Word serial) {
  std::erase_if(warp.copies[lane], [&](const AsyncCopy& copy) {
    if (copy.group >= groups || copy.serial > serial) return false;
    warp.block.reach(copy.piece.offset, copy.piece.size, WRITE);
    warp.block.land(copy.piece);
    return true;
  });
}

static Action start_copy(Instruction& in) {
  int optional = in.count() - 3 - in.take("L2::cache_hint");
  Space to_space = take_space(in), from_space = take_space(in);
  if (in.choose({"ca", "cg"}) < 0 || to_space != SHARED || from_space != GLOBAL) return {};
  in.ignore({"L2::"});
  Operand to = in.operands[0], from = in.operands[1];
  int size = in.slot(2), source_size = in.slot(optional ? 3 : 2);
  bool may_ignore_source = optional && in.operands[3].is_predicate;
  return [=](Warp& warp, Mask lanes) {
    warp.copy_serial++;
    FOR_LANES(lane, lanes) {
      Piece piece{warp.find_shared(SHARED, warp.address(to, lane)).offset,
                  uint32_t(warp[size][lane])};
      uint32_t read = warp[source_size][lane];
      if (may_ignore_source) read = read & 1 ? 0 : piece.size;
      if (read > piece.size) fail(ILLEGAL_USE, "it reads %u bytes to write %u", read, piece.size);
      check_alignment(piece.offset, piece.size);
      if (Word address = warp.address(from, lane); read) {
        check_alignment(address, piece.size);
        memcpy(piece.bytes, warp.reach_global(address, read, READ), read);
      }
      warp.block.begin_async_write(piece);
      warp.copies[lane].push_back({piece, warp.copy_groups[lane], warp.copy_serial});
    }
  };
}

static Action arrive_when_landed(Instruction& in) {
  bool is_counted = in.take("noinc");
  Space space = take_space(in);
  in.take("b64");
  return [=, at = in.operands[0]](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      MBarrier& barrier =
          warp.block.mbarrier(warp.find_shared(space, warp.address(at, lane)).offset);
      barrier.pending += !is_counted;
      barrier.in_flight.push_back([&warp, &barrier, lane, serial = warp.copy_serial] {
        land_copies(warp, lane, ~Word(0), serial);
        barrier.update(1, 0);
      });
    }
    warp.grid.progress++;
  };
}

static Action store_to_block(Instruction& in) {
  Space space = take_space(in);
  int size = in.take_type().bytes();
  in.choose({"v2", "v4"}), ignore_ordering(in);
  if (!in.take("mbarrier::complete_tx::bytes")) return {};
  Operand to = in.operands[0], from = in.operands[1], at = in.operands[2];
  return [=](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      auto [block, offset] = warp.find_shared(space, warp.address(to, lane));
      SharedPlace barrier = warp.find_shared(space, warp.address(at, lane));
      if (&barrier.block != &block)
        fail(ILLEGAL_USE, "the data and the mbarrier are in two blocks");
      Piece piece{offset, uint32_t(size * from.size())};
      check_alignment(offset, piece.size);
      for (int i = 0; i < from.size(); i++)
        memcpy(piece.bytes + i * size, &warp[from[i]][lane], size);
      block.send({piece}, barrier.offset);
    }
  };
}

Action decode_async_copy(Instruction& in) {
  if (!in.take("async")) return {};
  if (in.name == "st") return store_to_block(in);
  if (in.name != "cp" || in.take("bulk")) return {};
  if (in.take("mbarrier") && in.take("arrive")) return arrive_when_landed(in);
  if (in.take("commit_group"))
    return [](Warp& warp, Mask lanes) {
      FOR_LANES(lane, lanes) warp.copy_groups[lane]++;
    };
  if (in.take("wait_all"))
    return [](Warp& warp, Mask lanes) {
      FOR_LANES(lane, lanes) land_copies(warp, lane, ++warp.copy_groups[lane], ~Word(0));
    };
  if (!in.take("wait_group")) return start_copy(in);
  return [spared = in.slot(0)](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      Word groups = warp.copy_groups[lane];
      land_copies(warp, lane, groups - std::min(groups, warp[spared][lane]), ~Word(0));
    }
  };
}
