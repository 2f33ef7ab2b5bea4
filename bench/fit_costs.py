"""Fits a card's costs again from its stored timings, as after a change to a cost model. No GPU.

python bench/fit_costs.py configs/nvidia-h100-80gb-hbm3.timings.json.gz
"""

from pathlib import Path

import typer

from simplegemm.benchmark import fitting
from simplegemm.cli.fit import fit_and_save


def main(timings: Path) -> None:
    fit_and_save(timings.parent, *fitting.read(timings))


if __name__ == "__main__":
    typer.run(main)
