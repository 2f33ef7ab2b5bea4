import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "two_ranks.py"


def test_parallel_layers_on_two_ranks_that_share_the_gpu(tmp_path):
    command = [sys.executable, SCRIPT, "cuda", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.split()) == sorted(
        2 * ["column_then_row_parallel_layers", "ddp", "fsdp2"]
    )
