"""Finds the data files that a wheel carries inside the package, and a checkout beside it."""

from pathlib import Path

PACKAGE = Path(__file__).parent.parent
ROOT = PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parent

TABLES = ROOT / "configs"
SUITE = ROOT / "bench" / "suite.csv"
