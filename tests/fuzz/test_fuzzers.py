"""A short seeded pass of each fuzzer. Run the scripts themselves for a long one."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import missing

RUNS = {"shell_parser": 8000, "frame_reader": 8000, "reply_reader": 8000}


@pytest.mark.parametrize("name", RUNS)
def test_a_short_pass_finds_nothing(name, tmp_path):
    if not importlib.util.find_spec("atheris"):
        missing("atheris is not installed")
    here = Path(__file__).parent
    done = subprocess.run(
        [sys.executable, here / f"{name}.py", "-seed=1", f"-runs={RUNS[name]}", "-timeout=30"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONHASHSEED": "0", "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    assert done.returncode == 0 and f"Done {RUNS[name]} " in done.stdout, done.stdout[-4000:]
