"""Fits a card's costs again from its stored timings, as after a change to a cost model. No GPU.

python bench/fit_costs.py configs/nvidia-h100-80gb-hbm3.timings.json.gz

Shapes whose figures are published are left out.
"""

from pathlib import Path

import typer
from published import is_published

from simplegemm.benchmark import fitting
from simplegemm.cli.fit import fit_and_save


def main(timings: Path) -> None:
    device, stored = fitting.read(timings)
    fit_and_save(timings.parent, device, [each for each in stored if not is_published(each.case)])


if __name__ == "__main__":
    typer.run(main)
