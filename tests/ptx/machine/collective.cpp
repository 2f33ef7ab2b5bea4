// What the lanes of a warp do together: shuffles, votes, reductions and moves of 8 x 8 matrices.
#include "machine.hpp"

static Action shuffle(Instruction& in) {
  enum { UPWARD, DOWNWARD, BUTTERFLY, INDEXED };
  int mode = in.choose({"up", "down", "bfly", "idx"});
  Operand to = in.operands[0];
  int from = in.slot(1), amount = in.slot(2), limits = in.slot(3);
  return [=](Warp& warp, Mask lanes) {
    Register values = warp[from];
    FOR_LANES(each, lanes) {
      int lane = each, b = warp[amount][lane] & 31, segment = warp[limits][lane] >> 8 & 31;
      int first = lane & segment, bound = first | (warp[limits][lane] & 31 & ~segment);
      int source = std::array{lane - b, lane + b, lane ^ b, first | (b & ~segment)}[mode];
      bool is_inside = mode == UPWARD ? source >= bound : source <= bound;
      if (!is_inside) source = lane;
      warp[to[0]][lane] = lanes >> source & 1 ? values[source] : REGISTER_POISON;
      if (to.size() > 1) warp[to[1]][lane] = is_inside;
    }
  };
}

// Each lane gets `function` of the source register, the lanes that its mask names, and its index.
static Action among_members(Instruction& in, std::function<Word(Register&, Mask, int)> function) {
  int to = in.slot(0), from = in.slot(1), members = in.members;
  return [=](Warp& warp, Mask lanes) {
    Register values = warp[from];
    FOR_LANES(lane, lanes) warp[to][lane] = function(values, lanes & warp[members][lane], lane);
  };
}

static Action vote(Instruction& in) {
  int mode = in.choose({"all", "any", "uni", "ballot"});
  return among_members(in, [=](Register& values, Mask members, int) {
    Mask ayes = 0;
    FOR_LANES(lane, members) ayes |= Mask(values[lane] & 1) << lane;
    return std::array<Word, 4>{ayes == members, ayes != 0, !ayes || ayes == members, ayes}[mode];
  });
}

static Action reduce_lanes(Instruction& in, Type t) {
  auto reduce = take_reduction(in, t);
  if (!reduce) return {};
  return among_members(in, [=](Register& values, Mask members, int own) {
    Word total = values[own];
    FOR_LANES(lane, members & ~(1u << own)) total = reduce(total, values[lane]);
    return total;
  });
}

static Action match(Instruction& in, Type t) {
  return among_members(in, [=](Register& values, Mask members, int own) {
    Word same = 0;
    FOR_LANES(lane, members) same |= Word(!((values[lane] ^ values[own]) & t.mask)) << lane;
    return same;
  });
}

static Action elect(Instruction& in) {
  Operand to = in.operands[0];
  return [=](Warp& warp, Mask lanes) {
    Word leader = std::countr_zero(lanes);
    FOR_LANES(lane, lanes) warp[to[0]][lane] = leader, warp[to[1]][lane] = lane == leader;
  };
}

// Eight lanes give the addresses of a matrix's rows, and each lane holds two of its elements.
static Action move_matrices(Instruction& in) {
  bool loads = in.name == "ldmatrix", transposes = in.take("trans");
  Space space = take_space(in);
  in.choose({"x1", "x2", "x4"});
  Operand values = in.operands[!loads], at = in.operands[loads];
  return [=](Warp& warp, Mask lanes) {
    require_whole_warp(lanes);
    uint16_t* rows[LANES];
    for (int lane = 0; lane < 8 * values.size(); lane++)
      rows[lane] = reinterpret_cast<uint16_t*>(
          warp.reach(space, lane, warp.address(at, lane), CHUNK, loads ? READ : WRITE));
    for (int matrix = 0; matrix < values.size(); matrix++) {
      uint16_t** own = rows + 8 * matrix;
      for (int lane = 0; lane < LANES; lane++) {
        int row = lane / 4, column = lane % 4 * 2;
        uint16_t& low = transposes ? own[column][row] : own[row][column];
        uint16_t& high = transposes ? own[column + 1][row] : own[row][column + 1];
        Word& word = warp[values[matrix]][lane];
        if (loads) word = Word(high) << 16 | low;
        else low = uint16_t(word), high = uint16_t(word >> 16);
      }
    }
  };
}

static Action transpose_matrix(Instruction& in) {
  int to = in.slot(0), from = in.slot(1);
  return [=](Warp& warp, Mask lanes) {
    require_whole_warp(lanes);
    Register old = warp[from];
    auto at = [&](int row, int column) {
      return old[4 * row + column / 2] >> column % 2 * 16 & 0xFFFF;
    };
    for (int lane = 0; lane < LANES; lane++)
      warp[to][lane] = at(lane % 4 * 2 + 1, lane / 4) << 16 | at(lane % 4 * 2, lane / 4);
  };
}

Action decode_collective(Instruction& in) {
  Type t = in.take_type();
  if (in.name == "activemask")
    return [to = in.slot(0)](Warp& warp, Mask lanes) {
      FOR_LANES(lane, lanes) warp[to][lane] = lanes;
    };
  if (!in.take("sync")) return {};
  if (in.is({"ldmatrix", "stmatrix", "movmatrix"})) {
    if (!in.take("aligned") || !in.take("m8n8") || t.bits != 16) return {};
    in.members = Instruction::WHOLE_WARP;
    return in.name == "movmatrix" && in.take("trans") ? transpose_matrix(in) : move_matrices(in);
  }
  if (!in.count()) return {};
  in.members = in.slot(in.count() - 1);
  if (in.name == "shfl") return shuffle(in);
  if (in.name == "vote") return vote(in);
  if (in.name == "redux") return reduce_lanes(in, t);
  if (in.name == "match" && in.take("any")) return match(in, t);
  if (in.name == "elect") return elect(in);
  if (in.name == "bar" && in.take("warp")) return [](Warp&, Mask) {};
  return {};
}
