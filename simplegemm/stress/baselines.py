"""Two ways to remember the first result, and to find where a later one differs from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .matrices import WORD_BYTES

SEARCH_WORDS = 2**20


class Difference(NamedTuple):
    word: int  # the first wrong one
    expected: Tensor | None  # its right value. If that is unknown, `word` only starts its line.
    wrong_words: int  # at least


class Copy:
    def __init__(self, words: Tensor) -> None:
        self.words, self.expected = words, words.clone()

    def differs(self) -> Tensor:
        """Does not wait for the GPU."""
        return (self.words != self.expected).any()

    def locate(self) -> Difference | None:
        differing = self.words != self.expected
        if not (count := sum(int(part.count_nonzero()) for part in differing.split(SEARCH_WORDS))):
            return None
        word = int(differing.view(torch.uint8).argmax())
        return Difference(word, self.expected[word], count)


class Checksums:
    """For a C that leaves no room for a copy: the words as a grid, summed along both axes.

    Sums wrap round, so every bit counts. Errors hide only if they cancel in every line and in every
    column of the grid, which takes at least four. The width is a prime, so that a faulty tile of C
    is no rectangle of the grid.
    """

    WIDTH = 4093

    def __init__(self, words: Tensor) -> None:
        self.words = words
        self.lines, self.columns = self._sums()

    @classmethod
    def peak_bytes(cls, c_bytes: int) -> int:
        return 4 * (c_bytes // cls.WIDTH + cls.WIDTH * WORD_BYTES)

    def differs(self) -> Tensor:
        """Does not wait for the GPU."""
        lines, columns = self._sums()
        return (lines != self.lines).any() | (columns != self.columns).any()

    def locate(self) -> Difference | None:
        lines, columns = self._sums()
        by_line, by_column = lines - self.lines, columns - self.columns
        if not (count := max(int(by_line.count_nonzero()), int(by_column.count_nonzero()))):
            return None
        line = int((by_line != 0).byte().argmax())
        # A word that is the only wrong one in its line and its column puts both off by as much.
        matching = ((by_column == by_line[line]) & (by_column != 0)).nonzero()
        if len(matching) != 1 or (word := line * self.WIDTH + int(matching)) >= len(self.words):
            return Difference(line * self.WIDTH, None, count)
        return Difference(word, self.words[word] - by_line[line], count)

    def _sums(self) -> tuple[Tensor, Tensor]:
        whole = len(self.words) // self.WIDTH * self.WIDTH
        grid, rest = self.words[:whole].view(-1, self.WIDTH), self.words[whole:]
        columns = grid.sum(0)
        columns[: len(rest)] += rest
        return torch.cat([grid.sum(1), rest.sum(0, keepdim=True)]), columns
