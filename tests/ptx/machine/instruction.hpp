// An instruction as `assembly.py` hands it over, and what decoding makes of it.
#pragma once

#include <functional>
#include <initializer_list>

#include "numbers.hpp"

constexpr int LANES = 32;
using Mask = uint32_t;  // a bit for each lane
constexpr Mask ALL_LANES = ~Mask(0);

struct Warp;
using Action = std::function<void(Warp&, Mask)>;
using Names = std::initializer_list<const char*>;

// Numbers, symbols and special registers have slots in the register file too.
struct Operand {
  std::vector<int> slots;  // several for a vector, a pair, or an address with coordinates
  int64_t offset = 0;      // of an address, or the place of a label
  bool is_address = false, is_predicate = false;

  int operator[](int index) const { return slots[index]; }
  int size() const { return int(slots.size()); }
};

struct Instruction {
  static constexpr int NONE = -1, WHOLE_WARP = -2;

  int line;
  std::string name;
  std::vector<std::string> modifiers;  // Decoding takes them. One left over is not understood.
  std::vector<Operand> operands;
  int guard = NONE;
  bool is_guard_negated = false;
  int members = NONE;  // the slot of the mask of lanes that must arrive together
  bool is_move = false, is_wgmma = false;
  Action run;

  int slot(int operand) const { return operands.at(operand).slots.at(0); }
  int count() const { return int(operands.size()); }
  bool is(Names names) const;
  bool take(const char* modifier);
  int choose(Names choices);  // the index of the one that is there, or NONE
  void ignore(Names prefixes);
  Type take_type();  // the first that is left
  Rounding take_rounding();
};

// Each returns nothing for an instruction that is another's.
Action decode_control(Instruction&), decode_integer(Instruction&), decode_bits(Instruction&),
    decode_float(Instruction&), decode_conversion(Instruction&), decode_comparison(Instruction&),
    decode_memory(Instruction&), decode_collective(Instruction&), decode_barrier(Instruction&),
    decode_mbarrier(Instruction&), decode_async_copy(Instruction&), decode_bulk_copy(Instruction&),
    decode_mma(Instruction&), decode_wgmma(Instruction&);

void decode(Instruction&);
