// What `program.py` calls.
#include <cstdarg>
#include <cstdio>
#include <sstream>

#include "machine.hpp"

static std::string formatted(const char* pattern, va_list values) {
  char text[512];
  vsnprintf(text, sizeof text, pattern, values);
  return text;
}

std::string format(const char* pattern, ...) {
  va_list values;
  va_start(values, pattern);
  std::string text = formatted(pattern, values);
  va_end(values);
  return text;
}

void fail(FaultKind kind, const char* pattern, ...) {
  va_list values;
  va_start(values, pattern);
  Fault fault{kind, formatted(pattern, values)};
  va_end(values);
  throw fault;
}

// A list is its length, and then its items.
template <class Item>
static std::vector<Item>& sized(std::istream& text, std::vector<Item>& items) {
  size_t count;
  text >> count;
  items.resize(count);
  return items;
}

// `listing` is what `listing.py` writes.
extern "C" Program* load_program(const char* listing) {
  std::istringstream text(listing);
  Program* program = new Program;
  text >> program->slots;
  for (auto& preset : sized(text, program->presets))
    text >> preset.slot >> preset.source >> preset.value;
  for (Instruction& in : sized(text, program->instructions)) {
    text >> in.line >> in.guard >> in.is_guard_negated >> in.name;
    for (std::string& modifier : sized(text, in.modifiers)) text >> modifier;
    for (Operand& operand : sized(text, in.operands)) {
      text >> operand.is_address >> operand.is_predicate >> operand.offset;
      for (int& slot : sized(text, operand.slots)) text >> slot;
    }
    decode(in);
  }
  return program;
}

// Returns the kind of the fault, or -1.
extern "C" int run_program(const Program* program, const Launch* launch, char* message,
                           size_t room) {
  try {
    Grid grid{*launch, *program};
    run_grid(grid);
    return -1;
  } catch (const Fault& fault) {
    snprintf(message, room, "%s", fault.message.c_str());
    return fault.kind;
  }
}
