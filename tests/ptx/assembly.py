"""Reads PTX's syntax: declarations, scopes, labels and operands. The meaning is in machine/."""

import ctypes
import re
import struct
from collections import ChainMap
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

SHARED_START = 1024  # as in machine.hpp
NO_GUARD = -1
COMMENT = re.compile(r"//.*|^[ \t]*\.(?:loc|file|version|target|address_size)\b.*", re.MULTILINE)
STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")
INSTRUCTION = re.compile(r"(?:@(!?)([%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.DOTALL)
VARIABLE = re.compile(
    r"\.(?P<space>shared|local|global|const|param)\s+(?:\.align\s+(?P<align>\d+)\s+)?"
    r"\.[a-z]+(?P<bits>\d+)\s+(?:\.ptr[^,;]*\s)?(?P<name>[\w$]+)(?:\[(?P<length>\d*)\])?"
    r"(?:\s*=\s*\{?(?P<values>[^};]*))?"
)
ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)\{")
FLOAT_CODES = {"f32": "f", "f64": "d"}


class Operand(NamedTuple):
    registers: list[int]
    offset: int = 0
    is_address: bool = False


@dataclass
class Instruction:
    line: int
    opcode: str
    operands: list[Operand]
    guard: int = NO_GUARD
    is_guard_negated: bool = False


@dataclass
class Space:
    """Variables laid end to end."""

    size: int = 0
    places: dict[str, tuple[int, int]] = field(default_factory=dict)  # offset and size

    def add(self, variable):
        width = int(variable["bits"]) // 8
        size = width * (1 if variable["length"] is None else int(variable["length"] or 0))
        offset = self.size + -self.size % int(variable["align"] or width)
        self.places[variable["name"]], self.size = (offset, size), offset + size
        return offset


class Entry:
    """One kernel of a PTX file. Every value that it names gets a number, as a register does."""

    def __init__(self, ptx, name=None):
        text = COMMENT.sub("", ptx)
        header = next(each for each in ENTRY.finditer(text) if name in (None, each[1]))
        self.name = header[1]
        self.directives = {
            key: [int(each) for each in values.split(",")]
            for key, values in re.findall(r"\.(\w+)\s+(\d[\d,\s]*)", header[3])
        }
        self.instructions, self.predicates, self.presets = [], set(), {}
        self.labels, self._numbers = set(), count()
        self._lay_out_variables(text, header)
        self._read_body(text, header.end())

    def _lay_out_variables(self, text, header):
        """Parameters and constants share a buffer, and go by their addresses on the host."""
        outside = text[: ENTRY.search(text).start()] + text[header.end() :]
        declared = [each for each in VARIABLE.finditer(outside) if each["space"] != "param"]
        parameters = list(VARIABLE.finditer(header[2]))
        shared, local, constant = Space(), Space(), Space()
        # Dynamic shared memory, which has no length, follows the rest.
        for variable in sorted(parameters + declared, key=lambda each: each["length"] == ""):
            {"shared": shared, "local": local}.get(variable["space"], constant).add(variable)
        self.shared_bytes, self.local_bytes = shared.size, local.size + -local.size % 16
        self.constants = ctypes.create_string_buffer(constant.size + SHARED_START)
        start = ctypes.addressof(self.constants) + -ctypes.addressof(self.constants) % SHARED_START
        self._symbols = {
            name: (source, first + offset)
            for space, source, first in (
                (shared, "shared", SHARED_START),
                (local, "number", 0),
                (constant, "number", start),
            )
            for name, (offset, _) in space.places.items()
        }
        self.parameters = [
            (self._symbols[each["name"]][1], constant.places[each["name"]][1])
            for each in parameters
        ]
        for variable in (each for each in declared if each["values"]):
            values = (_number(each.strip(), "") for each in variable["values"].split(","))
            width = int(variable["bits"]) // 8
            data = b"".join(each.to_bytes(8, "little")[:width] for each in values)
            ctypes.memmove(self._symbols[variable["name"]][1], data, len(data))

    def _read_body(self, text, at):
        scopes, jumps, line = [ChainMap()], [], text.count("\n", 0, at) + 1
        counted = at
        while scopes:
            found = STATEMENT.match(text, at)
            statement, at, scope = found[1], found.end(), scopes[-1]
            line, counted = line + text.count("\n", counted, found.start(1)), found.start(1)
            if statement == "{":
                scopes.append(scope.new_child())
            elif statement == "}":
                scopes.pop()
            elif statement.endswith(":"):
                scope[statement] = len(self.instructions)
                self.labels.add(len(self.instructions))
            elif declaration := REGISTERS.match(statement[:-1]):
                self._declare(scope, *declaration.groups())
            elif not statement.startswith("."):
                self._read_instruction(statement[:-1], line, scope, jumps)
        self.instructions.append(Instruction(line, "ret", []))
        for instruction, label, scope in jumps:
            instruction.operands = [Operand([], scope[f"{label}:"])]

    def _declare(self, scope, kind, names):
        for name, length in re.findall(r"([%\w$]+)(?:<(\d+)>)?", names):
            family = [f"{name}{index}" for index in range(int(length))] if length else [name]
            numbered = dict(zip(family, self._numbers, strict=False))
            scope.update(numbered)
            if kind == "pred":
                self.predicates.update(numbered.values())

    def _read_instruction(self, statement, line, scope, jumps):
        negation, guard, opcode, rest = INSTRUCTION.match(statement).groups()
        instruction = Instruction(line, opcode, [], scope.get(guard, NO_GUARD), bool(negation))
        if opcode.partition(".")[0] == "bra":
            jumps.append((instruction, rest.strip(), scope))
        else:
            try:
                for text in OPERAND.findall(rest):
                    instruction.operands.append(self._operand(text.strip(), instruction, scope))
            except ValueError:  # The machine reports it, if a thread gets there.
                instruction.opcode, instruction.operands = "unreadable", []
        self.instructions.append(instruction)

    def _operand(self, text, instruction, scope):
        if text.startswith("["):
            start, *coordinates = re.split(r"[\s,{}]+", text[1:-1].replace(" + ", "+").strip(" }"))
            base, _, offset = start.partition("+")
            registers = [self._register(each, instruction, scope) for each in (base, *coordinates)]
            return Operand(registers, int(offset or "0", 0), is_address=True)
        parts = re.split(r"[,|]", text.strip("{}"))
        return Operand([self._register(each.strip(), instruction, scope) for each in parts])

    def _register(self, text, instruction, scope):
        if (register := scope.get(text)) is not None:
            return register
        if text == "_":
            return next(self._numbers)
        if text.startswith("!"):
            opposite = next(self._numbers)
            operands = [Operand([opposite]), Operand([scope[text[1:]]])]
            self.instructions.append(Instruction(instruction.line, "not.pred", operands))
            return opposite
        name, _, suffix = re.sub(r"^generic\((.*)\)", r"\1", text).partition("+")
        if name in self._symbols:
            source, address = self._symbols[name]
            preset = source, address + int(suffix or "0")
        elif text.startswith("%"):
            name, _, axis = text.partition(".")
            preset = name, "xyz".index(axis)
        else:
            preset = "number", _number(text, instruction.opcode.rpartition(".")[2])
        if preset not in self.presets:
            self.presets[preset] = next(self._numbers)
        return self.presets[preset]


def _number(text, kind):
    """Its bits, as an operand of that type."""
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    if kind in FLOAT_CODES and "." in text:
        return int.from_bytes(struct.pack(FLOAT_CODES[kind], float(text)), "little")
    return (32 if text == "WARP_SZ" else int(text.rstrip("U"), 0)) % 2**64
