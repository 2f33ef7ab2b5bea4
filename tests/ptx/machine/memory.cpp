// Loads, stores, atomics and the conversions of addresses.
#include "machine.hpp"

static Word read_word(const uint8_t* bytes, int size) {
  if (size == 4) return *reinterpret_cast<const uint32_t*>(bytes);
  if (size == 2) return *reinterpret_cast<const uint16_t*>(bytes);
  return size == 1 ? *bytes : *reinterpret_cast<const Word*>(bytes);
}

static void write_word(uint8_t* bytes, int size, Word word) {
  if (size == 4) memcpy(bytes, &word, 4);
  else memcpy(bytes, &word, size);
}

static Action load(Instruction& in, Space space, Type t) {
  // Such a load may be polling, so the other warps get a turn.
  bool yields = in.choose({"relaxed", "acquire", "volatile", "cv"}) != Instruction::NONE;
  in.choose({"nc"}), in.choose({"ca", "cg", "cs", "lu"}), ignore_ordering(in);
  Operand to = in.operands[0], at = in.operands[1];
  int size = t.bytes();
  return [=](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      const uint8_t* bytes =
          warp.reach(space, lane, warp.address(at, lane), size * to.size(), READ);
      for (int slot : to.slots) warp[slot][lane] = t.extend(read_word(bytes, size)), bytes += size;
    }
    if (yields) warp.step = Warp::YIELD;
  };
}

static Action store(Instruction& in, Space space, Type t) {
  in.choose({"wb", "cg", "cs", "wt"}), ignore_ordering(in);
  Operand at = in.operands[0], from = in.operands[1];
  int size = t.bytes();
  return [=](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      uint8_t* bytes = warp.reach(space, lane, warp.address(at, lane), size * from.size(), WRITE);
      for (int slot : from.slots) write_word(bytes, size, warp[slot][lane]), bytes += size;
    }
    warp.grid.progress++;
  };
}

std::function<Word(Word, Word)> take_reduction(Instruction& in, Type t) {
  enum { ADD, MIN, MAX, AND, OR, XOR, INC, DEC, EXCH };
  int operation = in.choose({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch"});
  in.take("noftz");
  if (operation == Instruction::NONE) return {};
  return [=](Word old, Word given) -> Word {
    if (t.is_float()) {
      Word packed = 0;
      for (int i = 0; i < t.count; i++) {
        double a = t.decode(t.element(old, i)), b = t.decode(t.element(given, i));
        double value = operation == ADD ? a + b : operation == MIN ? fmin(a, b) : fmax(a, b);
        packed |= t.encode(value) << i * t.bits;
      }
      return packed;
    }
    old &= t.mask, given &= t.mask;
    switch (operation) {
      case ADD: return old + given;
      case MIN: return t.order(old) < t.order(given) ? old : given;
      case MAX: return t.order(old) > t.order(given) ? old : given;
      case AND: return old & given;
      case OR: return old | given;
      case XOR: return old ^ given;
      case INC: return old >= given ? 0 : old + 1;
      case DEC: return old == 0 || old > given ? given : old - 1;
      default: return given;
    }
  };
}

static Action atomic(Instruction& in, Space space, Type t) {
  ignore_ordering(in);
  bool returns = in.name == "atom", swaps = in.take("cas");
  auto reduce = take_reduction(in, t);
  if (!reduce && !swaps) return {};
  Operand to = in.operands[0], at = in.operands[returns], given = in.operands[returns + 1];
  int size = t.bytes(), replacement = swaps ? in.slot(3) : 0;
  return [=](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      uint8_t* bytes = warp.reach(space, lane, warp.address(at, lane), size * given.size(), WRITE);
      for (int i = 0; i < given.size(); i++, bytes += size) {
        Word old = read_word(bytes, size), operand = warp[given[i]][lane];
        if (!swaps) write_word(bytes, size, reduce(old, operand));
        else if (old == (operand & t.mask)) write_word(bytes, size, warp[replacement][lane]);
        warp.grid.progress += read_word(bytes, size) != old;
        if (returns) warp[to[i]][lane] = old;
      }
    }
    if (returns) warp.step = Warp::YIELD;
  };
}

static Action convert_address(Instruction& in, Space space) {
  Word window = space == GLOBAL ? 0 : space == LOCAL ? LOCAL_WINDOW : SHARED_WINDOW;
  Word kept = low_bits(window ? 32 : 64);
  if (in.take("to")) window = 0;
  return lanewise(in, [=](Word address) { return window | (address & kept); });
}

static Action map_to_block(Instruction& in) {
  int to = in.slot(0), from = in.slot(1), rank = in.slot(2);
  return [=](Warp& warp, Mask lanes) {
    // A rank outside the cluster is a fault only where the address is used.
    FOR_LANES(lane, lanes)
      warp[to][lane] = (warp[from][lane] & ~(Word(0xFF) << RANK_SHIFT)) | (warp[rank][lane] & 0xFF)
                                                                              << RANK_SHIFT;
  };
}

Action decode_memory(Instruction& in) {
  if (in.is({"prefetch", "prefetchu", "applypriority"})) {
    in.modifiers.clear();
    return [](Warp&, Mask) {};
  }
  if (in.name == "createpolicy") {
    in.modifiers.clear();
    return lanewise(in, [](Word) { return Word(0); });
  }
  Space space = take_space(in);
  Type t = in.take_type();
  in.choose({"v2", "v4", "v8"});
  if (!t.bits) return {};
  if (in.is({"ld", "ldu"})) return load(in, space, t);
  if (in.name == "st") return store(in, space, t);
  if (in.is({"atom", "red"})) return atomic(in, space, t);
  if (in.name == "cvta") return convert_address(in, space);
  if (in.name == "mapa") return map_to_block(in);
  return {};
}
