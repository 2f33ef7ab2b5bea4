import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "two_ranks.py"


def test_dtensors_ddp_and_fsdp2_on_two_ranks(tmp_path):
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, SCRIPT, "cpu", tmp_path]
    done = subprocess.run(command, env=no_gpu, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.split()) == 2 * 6
