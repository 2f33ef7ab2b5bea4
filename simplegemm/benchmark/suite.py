"""Reads suite files: CSV with one problem on each row."""

import cmath
import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import torch
from bs4.dammit import UnicodeDammit

from .. import configs
from ..core import dtypes
from ..core.dtypes import DType
from .cases import Case
from .layer_cases import make_case

MAX_BYTES = 2**20
ENCODINGS = ["utf-8", "windows-1252"]  # tried in turn, unless a byte-order mark decides
SEPARATORS = ",;\t|"
NOT_ROWS = ("#", "```")  # a comment, or the fence of a block pasted from Markdown
SIZES = ("m", "n", "k")
DEFAULTS = {
    "class": "all",
    "dtype": "fp16",
    "batch": "1",
    "a_major": "k",
    "b_major": "k",
    "options": "",
}
COLUMNS = (*SIZES, *DEFAULTS)
OPTIONS = (
    "bias",
    "activation=",
    "alpha=",
    "beta=",
    "scales=",
    "precision=",
    "b_dtype=",
    "out_dtype=",
    "config=",
    "gate",
    "epilogue=",
    "groups=",
    "k_groups=",
    "weights=",
    "group_size=",
    "zero_point",
    "scale_dtype=",
)


@dataclass(frozen=True)
class Row:
    group: str
    name: str
    case: Case | None
    skipped: str | None = None  # why there is no case

    @classmethod
    def of(cls, case: Case) -> "Row":
        return cls(case.group, str(case), case)


def read(path: Path) -> list[Row]:
    with path.open("rb") as file:
        contents = file.read(MAX_BYTES + 1)
    if len(contents) > MAX_BYTES:
        raise ValueError(f"{path} is above the limit of {MAX_BYTES >> 20} MiB; split it")
    text = UnicodeDammit(contents, user_encodings=ENCODINGS).unicode_markup if contents else ""
    lines = io.StringIO(text, newline=None).readlines()
    found = _find_header(lines)
    if found is None:
        raise ValueError(f"{path} has no header with the columns m, n and k; a suite is CSV text")
    start, separator = found
    reader = _reader(lines[start:], separator)
    try:
        rows = list(_rows(reader))
    except (ValueError, TypeError, csv.Error) as error:
        raise ValueError(f"{path}, line {start + reader.line_num}: {error}") from None
    if not rows:
        raise ValueError(f"{path} has no rows below its header")
    return rows


def parse_dtype(text: str) -> DType:
    """Our name for a type, or any of PyTorch's."""
    name = text.strip().lower()
    if name in dtypes.BY_NAME:
        return dtypes.BY_NAME[name]
    in_torch = vars(torch).get(name.removeprefix("torch."))
    if isinstance(in_torch, torch.dtype) and in_torch in dtypes.BY_TORCH:
        return dtypes.BY_TORCH[in_torch]
    raise ValueError(f"type {text!r} is unknown; use one of {', '.join(dtypes.BY_NAME)}")


def _reader(lines: list[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """Its index and the separator. Lines above it are titles."""
    for index, line in enumerate(lines):
        for separator in SEPARATORS:
            if set(SIZES) <= set(_column_names(line.replace('"', "").split(separator))):
                return index, separator
    return None


def _rows(reader: Iterator[list[str]]) -> Iterator[Row]:
    header = _column_names(next(reader))
    _check_header(header)
    width = max(index for index, name in enumerate(header) if name) + 1
    for record in reader:
        cells = [" ".join(cell.split()) for cell in record]
        if not any(cells) or cells[0].startswith(NOT_ROWS) or _column_names(cells) == header:
            continue
        if any(cells[width:]):
            raise ValueError("it has more cells than the header; quote a cell that holds commas")
        cells += [""] * (width - len(cells))
        yield _row(DEFAULTS | dict(zip(header, cells, strict=False)))


def _check_header(header: list[str]) -> None:
    missing = [name for name in COLUMNS if name not in header]
    for name in filter(None, header):
        if name in COLUMNS and header.count(name) > 1:
            raise ValueError(f"column {name} appears twice")
        if name not in COLUMNS and missing:  # it may be a missing one, misspelled
            raise ValueError(f"column {name!r} is unknown, and these are not there: {missing}")


def _row(cells: dict[str, str]) -> Row:
    for name in COLUMNS:
        has_controls = any(unicodedata.category(each) == "Cc" for each in cells[name])
        if has_controls or not (cells[name] or name == "options"):
            raise ValueError(f"{name} is {cells[name]!r}; it needs a printable value")
    group = cells["class"].lower()
    batch, m, n, k = (_whole_number(name, cells[name]) for name in ("batch", *SIZES))
    layout = _major("a_major", cells, "m") + _major("b_major", cells, "n")
    dtype, options = parse_dtype(cells["dtype"]), parse_options(cells["options"])
    sizes = {"batch": batch, "m": m, "n": n, "k": k}
    return Row.of(make_case(dtype=dtype, layout=layout, group=group, **sizes, **options))


def _whole_number(name: str, text: str) -> int:
    """Also as spreadsheets write them: 4096.0, 4096,00 and 1E+06."""
    is_number = re.fullmatch(r"\+?0*[0-9]{1,18}([.,][0-9]{1,18})?([eE]\+?0*[0-9]{1,2})?", text)
    may_be_thousands = re.fullmatch(r"\+?[0-9]{1,3}[.,]000", text)  # 4.000 may be 4 or 4000
    value = Decimal(text.replace(",", ".")) if is_number and not may_be_thousands else 0
    if value < 1 or value != int(value):
        raise ValueError(
            f"{name} is {text!r}; write a whole number from 1 up, with no thousands separator"
        )
    return int(value)


def _major(name: str, cells: dict[str, str], other: str) -> str:
    if cells[name].lower() not in ("k", other):
        raise ValueError(f"{name} is {cells[name]!r}; use k or {other}")
    return cells[name].lower()


def parse_options(text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    # Words, where a config's brackets may hold spaces.
    for word in re.findall(r"[^\s(]+\(.*\)|\S+", re.sub(" ?= ?", "=", text)):
        name, equals, value = word.partition("=")
        name = name.lower()
        if name in options:
            raise ValueError(f"option {name} appears twice")
        if name + equals not in OPTIONS:
            raise ValueError(f"option {word!r} is unknown; use {', '.join(OPTIONS)}")
        options[name] = _option_value(name, value)
    return options


def _option_value(name: str, text: str) -> Any:
    match name:
        case "config":
            return configs.parse(text)
        case "b_dtype" | "out_dtype" | "scale_dtype":
            return parse_dtype(text)
        case "activation" | "scales" | "precision" | "epilogue" | "weights":
            return text.lower()
        case "groups" | "k_groups" | "group_size":
            return _whole_number(name, text)
        case "alpha" | "beta":
            return _coefficient(name, text)
    return True


def _coefficient(name: str, text: str) -> complex:
    try:
        value = complex(text)
    except ValueError:
        value = cmath.nan
    if not cmath.isfinite(value):
        raise ValueError(f"{name} is {text!r}; write a number such as 1, 0.5 or 1+2j")
    return value if value.imag else value.real
