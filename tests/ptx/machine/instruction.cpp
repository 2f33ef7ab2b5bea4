#include <stdexcept>

#include "machine.hpp"

bool Instruction::is(Names names) const {
  for (const char* each : names)
    if (name == each) return true;
  return false;
}

bool Instruction::take(const char* modifier) {
  auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

int Instruction::choose(Names choices) {
  for (const char* const& each : choices)
    if (take(each)) return int(&each - choices.begin());
  return NONE;
}

void Instruction::ignore(Names prefixes) {
  for (const char* prefix : prefixes)
    std::erase_if(modifiers, [&](const std::string& each) { return each.starts_with(prefix); });
}

Type Instruction::take_type() {
  for (const std::string& each : modifiers)
    if (Type type = type_named(each); type.bits) return take(std::string(each).c_str()), type;
  return {};
}

Rounding Instruction::take_rounding() {
  return Rounding(std::max(0, choose({"rn", "rz", "rm", "rp", "rna"})));
}

void decode(Instruction& instruction) {
  for (auto decoder :
       {decode_control, decode_integer, decode_bits, decode_float, decode_conversion,
        decode_comparison, decode_memory, decode_collective, decode_barrier, decode_mbarrier,
        decode_async_copy, decode_bulk_copy, decode_mma, decode_wgmma}) {
    Instruction attempt = instruction;
    try {
      attempt.run = decoder(attempt);
    } catch (const std::out_of_range&) {  // a form with fewer operands than the known one
    }
    if (attempt.run && attempt.modifiers.empty()) {
      instruction = std::move(attempt);
      return;
    }
  }
  // Only when it is reached, so that a path that is never taken does not stop a kernel.
  instruction.run = [](Warp&, Mask) { fail(UNKNOWN_INSTRUCTION, "the emulator lacks it"); };
}
