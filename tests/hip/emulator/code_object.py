"""Reads the kernels out of a built library, with LLVM's tools."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SPECIAL_REGISTERS = {"vcc": (106, 2), "vcc_lo": (106, 1), "vcc_hi": (107, 1), "m0": (124, 1)}
SPECIAL_REGISTERS |= {"exec": (126, 2), "exec_lo": (126, 1), "exec_hi": (127, 1)}
FIRST_AGPR = 256  # accumulator registers follow the vector registers in one file


@dataclass(frozen=True)
class Operand:
    kind: str  # "v" or "s" for registers, else "constant"
    value: int | float  # the first register's index, or the constant
    count: int = 1
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False

    @property
    def is_literal(self):
        """Whether it follows the instruction. Small integers and some floats are inline."""
        return self.kind == "constant" and type(self.value) is int and not -16 <= self.value <= 64


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: tuple[Operand, ...]
    modifiers: dict[str, str]
    size: int
    text: str


@dataclass(frozen=True)
class Kernel:
    target: str
    entry: int
    code: dict[int, Instruction]  # by address
    arguments: list[tuple[int, int, str]]  # offset, size and kind
    metadata: dict[str, int]
    descriptor: dict[str, int]  # which registers the hardware fills at the start


@cache
def parse_operand(text):
    if text in SPECIAL_REGISTERS:
        return Operand("s", *SPECIAL_REGISTERS[text])
    if match := re.fullmatch(r"(-?)(\|?)(sext\()?([vsa])\[?(\d+):?(\d*)\]?[|)]?", text):
        minus, bar, sext, file, first, last = match.groups()
        index = int(first) + (FIRST_AGPR if file == "a" else 0)
        count = int(last or first) - int(first) + 1
        return Operand(
            "s" if file == "s" else "v", index, count, bool(minus), bool(bar), bool(sext)
        )
    return Operand("constant", 0 if text == "off" else float(text) if "." in text else int(text, 0))


def parse_instruction(text, size):
    opcode, *words = text.replace(", ", " ").split()
    operands, modifiers = [], {}
    for word in [] if opcode == "s_waitcnt" else words:
        if word == "off" or re.match(r"-?\|?(sext\()?([vsa][\d\[]|\d|vcc|exec|m0)", word):
            operands.append(parse_operand(word))
        else:
            name, _, value = word.partition(":")
            modifiers[name] = value
    opcode = re.sub(r"_(e32|e64|sdwa)$", "", opcode)  # encodings of one operation
    return Instruction(opcode, tuple(operands), modifiers, size, text)


def parse_code(listing):
    lines = re.findall(r"^\t(.*?) *// (\w+):((?: [0-9A-F]{8})+)", listing, re.MULTILINE)
    return {
        int(address, 16): parse_instruction(text, 4 * len(words.split()))
        for text, address, words in lines
    }


def numbers(pattern, text):
    return {name: int(value) for name, value in re.findall(pattern, text, re.MULTILINE)}


@cache
def read_kernels(library, target, tools):
    """The kernels that `library` holds for `target`, by their mangled names."""

    def run(tool, *arguments):
        return subprocess.check_output([Path(tools, tool), *arguments], text=True)

    with tempfile.TemporaryDirectory() as scratch:
        bundle, elf = f"{scratch}/bundle", f"{scratch}/elf"
        run("llvm-objcopy", f"--dump-section=.hip_fatbin={bundle}", library, f"{scratch}/rest")
        wanted = f"--targets=hipv4-amdgcn-amd-amdhsa--{target}"
        files = (f"--input={bundle}", f"--output={elf}")
        run("clang-offload-bundler", "--unbundle", "--type=o", wanted, *files)
        listing = run("llvm-objdump", "--disassemble", "--disassemble-zeroes", elf)
        descriptors = run("llvm-objdump", "--disassemble-all", "--section=.rodata", elf)
        notes = run("llvm-readelf", "--notes", elf)

    kernels = {}
    for note in notes.split("\n  - .")[1:]:
        name = re.search(r"^    \.name: +(\S+)", note, re.MULTILINE)[1]
        code = parse_code(listing.split(f"<{name}>:\n")[1].split("\n\n")[0])
        arguments = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", note)
        descriptor = descriptors.split(f".amdhsa_kernel {name}\n")[1].split(".end_amdhsa")[0]
        kernels[name] = Kernel(
            target=target,
            entry=min(code),
            code=code,
            arguments=[(int(offset), int(size), kind) for offset, size, kind in arguments],
            metadata=numbers(r"^    \.(\w+): +(\d+)$", note),
            descriptor=numbers(r"\.amdhsa_(\w+) (\d+)$", descriptor),
        )
    return kernels
