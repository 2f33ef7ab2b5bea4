"""Checks the first result against float64, and every later one against the first."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..benchmark.check import WrongResultError, blocks, check
from .baselines import Checksums, Copy
from .job import Job
from .matrices import WORD_BYTES, Batch
from .memory import Allowance


@dataclass(frozen=True)
class Mismatch:
    """The first wrong element of an iteration, or with no values, where to start looking."""

    matrix: int
    row: int
    column: int
    found: str | None
    expected: str | None
    wrong_words: int

    def __str__(self) -> str:
        place = f"row {self.row}, column {self.column} of matrix {self.matrix}"
        count = f"{WORD_BYTES}-byte words that differ: {self.wrong_words:,}"
        if self.expected is None:
            return f"the checksums are wrong from {place} on ({count} or more)"
        return f"{place} is {self.found} but should be {self.expected} ({count})"


class Verifier:
    def __init__(self, job: Job, a: Batch, b: Batch, c: Batch, allowance: Allowance) -> None:
        self.job, self.a, self.b, self.c, self.allowance = job, a, b, c, allowance
        self.elements, self.words = c.elements, c.memory.view(torch.int64)
        # Each column starts one value further into the same short list, which takes no room.
        _, columns, height = self.elements.shape
        values = self.elements.view(-1)[: columns + height - 1].clone()
        self.initial = values.as_strided((columns, height), (1, 1))

    def reset(self) -> None:
        """Or beta would drive C to infinity, and a store that was lost would go unseen."""
        self.elements.copy_(self.initial)

    def accept_first_result(self) -> None:
        """Raises WrongResultError if C is not the product."""
        job, block = self.job, self.allowance.block_elements
        group = max(1, block // max(operand.elements for operand in job.operands))
        for first in range(0, job.batch_count, group):
            try:
                self._check(slice(first, first + group))
            except WrongResultError as error:
                counted = f", counting matrices from {first}" if first else ""
                raise WrongResultError(f"the first result is wrong: {error}{counted}") from None
        self.baseline = Copy(self.words) if self.allowance.copies_c else Checksums(self.words)

    def differs(self) -> Tensor:
        """Does not wait for the GPU."""
        return self.baseline.differs()

    def locate(self) -> Mismatch | None:
        """None if C is right after all."""
        if (difference := self.baseline.locate()) is None:
            return None
        word, right_word, wrong_words = difference
        c = self.job.c
        byte, found, expected = word * WORD_BYTES, None, None
        if right_word is not None:
            start = word - word % 2  # an element may be two words
            now = self.words[start : start + 2].cpu()
            before = now.clone()
            before[word - start] = int(right_word)
            offset = int((now.view(torch.uint8) != before.view(torch.uint8)).nonzero()[0])
            byte = start * WORD_BYTES + offset
            found, expected = (
                repr(each.view(c.dtype.torch)[offset // c.dtype.size].item())
                for each in (now, before)
            )
        matrix, within = divmod(byte // c.dtype.size, c.elements)
        column, row = divmod(within, c.leading_dimension)
        return Mismatch(matrix, row, column, found, expected, wrong_words)

    def _check(self, part: slice) -> None:
        job, block = self.job, self.allowance.block_elements
        (alpha, beta), c = job.coefficients, self.c.matrices[part]
        if "testing" in job.words:
            _check_constant(c, job.k + int(beta), block)
        else:
            a, b = self.a.matrices[part], self.b.matrices[part].mT
            old_c = self.initial[:, : job.c.rows].mT
            check(c, a, b, alpha=alpha, beta=beta, old_c=old_c, block_elements=block)


def _check_constant(c: Tensor, value: int, block_elements: int) -> None:
    for rows, columns in blocks(c, 1, block_elements):
        wrong = c[:, rows, columns] != torch.tensor(value).to(c.dtype)
        if wrong.any():
            matrix, row, column = map(int, torch.unravel_index(wrong.byte().argmax(), wrong.shape))
            at = matrix, rows.start + row, columns.start + column
            raise WrongResultError(f"C{list(at)} is {c[at].item()} but should be {value}")
