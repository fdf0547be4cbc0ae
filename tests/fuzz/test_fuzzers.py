"""A short seeded pass of each fuzzer. Run the scripts themselves for a long one."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import missing

RUNS = {"shell_parser": 8000, "frame_reader": 8000, "reply_reader": 8000, "network_parsers": 6000}


def run(name, runs, folder):
    """Its output. libFuzzer's choices also hang on addresses, and on when it rereads its corpus."""
    if not importlib.util.find_spec("atheris"):
        missing("atheris is not installed")
    script = Path(__file__).with_name(f"{name}.py")
    done = subprocess.run(
        ["setarch", "-R", sys.executable, script, "-seed=1", "-reload=0", f"-runs={runs}", "-timeout=30"],
        cwd=folder,
        env={**os.environ, "PYTHONHASHSEED": "0", "TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    assert done.returncode == 0 and f"Done {runs} " in done.stdout, done.stdout[-4000:]
    return done.stdout


@pytest.mark.parametrize("name", RUNS)
def test_a_short_pass_finds_nothing(name, tmp_path):
    run(name, RUNS[name], tmp_path)


def test_a_pass_tries_the_same_inputs_each_time(tmp_path_factory):
    outputs = [run("reply_reader", 3000, tmp_path_factory.mktemp("pass")) for _ in range(2)]
    first, second = (re.findall(r"#\d+\s+(?:NEW|REDUCE).*? lim:", output) for output in outputs)
    assert first and first == second
