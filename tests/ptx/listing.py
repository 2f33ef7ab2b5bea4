"""Gives a kernel's registers their slots, and writes it out for `load_program` in machine/."""

from collections import defaultdict
from itertools import count

from .assembly import NO_GUARD

READ_THEIR_FIRST_OPERAND = ("bar", "nanosleep", "wgmma")


def listing(entry):
    slots = _assign_slots(entry)
    words = [max(slots.values(), default=0) + 1, len(entry.presets)]
    for (source, value), register in entry.presets.items():
        words += slots[register], source, value
    words.append(len(entry.instructions))
    for instruction in entry.instructions:
        name, *modifiers = instruction.opcode.split(".")
        guard = slots.get(instruction.guard, NO_GUARD), int(instruction.is_guard_negated)
        words += instruction.line, *guard, name, len(modifiers), *modifiers
        words.append(len(instruction.operands))
        for registers, offset, is_address in instruction.operands:
            words += int(is_address), int(not entry.predicates.isdisjoint(registers)), offset
            words += len(registers), *(slots[each] for each in registers)
    return " ".join(map(str, words))


def _assign_slots(entry):
    """Most registers live for a few instructions. They share slots, to keep a warp small."""
    slots, new, free = {}, count(), []
    ends = defaultdict(list)
    for register, last in _short_lives(entry).items():
        ends[last].append(register)
    short_lived = {register for registers in ends.values() for register in registers}
    for register in entry.presets.values():
        slots[register] = next(new)
    for place, instruction in enumerate(entry.instructions):
        for register in _sources(instruction) + _results(instruction):
            if register not in slots:
                slots[register] = free.pop() if free and register in short_lived else next(new)
        free += (slots[register] for register in ends[place])
    return slots


def _short_lives(entry):
    """The last use of each register that is set, and then used, with no label between."""
    last, born, lasting, stretch = {}, {}, set(entry.presets.values()), 0
    for place, instruction in enumerate(entry.instructions):
        stretch += place in entry.labels
        sources, results = _sources(instruction), _results(instruction)
        if instruction.opcode.startswith("wgmma"):  # which uses them until its wait
            lasting.update(sources)
        lasting.update(each for each in sources if each not in born)
        for register in sources + results:
            if register not in born and instruction.guard != NO_GUARD:
                lasting.add(register)
            if born.setdefault(register, stretch) != stretch:
                lasting.add(register)
            last[register] = place
    return {register: place for register, place in last.items() if register not in lasting}


def _has_result(instruction):
    if not instruction.operands or instruction.opcode.startswith(READ_THEIR_FIRST_OPERAND):
        return False
    return not instruction.operands[0].is_address


def _results(instruction):
    return instruction.operands[0].registers if _has_result(instruction) else []


def _sources(instruction):
    operands = instruction.operands[_has_result(instruction) :]
    guard = [] if instruction.guard == NO_GUARD else [instruction.guard]
    return guard + [register for operand in operands for register in operand.registers]
