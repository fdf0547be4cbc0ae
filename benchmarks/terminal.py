"""Simple commands beside `bash -c`, first commands, and what checking a loop's words costs.

python benchmarks/terminal.py [--only simple first loops] [--backends NAME ...]

All sides run in turns, and every output is checked.
"""

import argparse
import collections
import contextlib
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measure import Samples, table

from sandbox import Policy, Pool, Sandbox
from sandbox.backends import NAMES

SIMPLE = {"echo hi": "hi\n", "ls": "f\n", "cat f | wc -l": "2\n"}
LOOPS = [
    'for f in *.csv; do wc -l "$f"; done',
    'for f in *.csv; do echo "$f: $(wc -l < "$f")"; done',
    'for f in *.csv; do head -n 1 "$f" | cut -d, -f1; done',
    'for f in *.csv; do [ -s "$f" ] && echo "${f%.csv}"; done',
]
FIRST_OF_A_PROCESS = """import sys, time
from sandbox import Sandbox
with Sandbox(sys.argv[1]) as box:
    started = time.perf_counter()
    assert box.shell("echo hi").stdout == "hi\\n"
    print((time.perf_counter() - started) * 1000)"""
Shell = Callable[[str], str]


def milliseconds(shell: Shell, command: str, expected: str) -> float:
    started = time.perf_counter()
    output = shell(command)
    elapsed = time.perf_counter() - started
    if output != expected:
        raise SystemExit(f"A wrong result cannot be timed: {command} printed {output!r}")
    return elapsed * 1000


def shell_of(box: Sandbox) -> Shell:
    return lambda command: box.shell(command).stdout


def bash(folder: Path, command: str) -> str:
    environment = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}  # a sandbox's locale, which bash must load
    words = ["/bin/bash", "-c", command]
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True).stdout


def simple(backends: list[str], folder: Path) -> None:
    (folder / "f").write_text("a\nb\n")
    shells: dict[str, Shell] = {}
    with contextlib.ExitStack() as stack:
        for name in backends:
            shells[name] = shell_of(stack.enter_context(Sandbox(name, files=folder / "f")))
            pool = stack.enter_context(Pool(1, most=1, preload=["pandas"], backend=name, files=folder / "f"))
            shells[f"{name}, with pandas"] = shell_of(pool.take())
        shells["bash -c"] = functools.partial(bash, folder)
        for command, expected in SIMPLE.items():
            samples: Samples = collections.defaultdict(list)
            for _ in range(10):
                for name, shell in shells.items():
                    samples[name] += [milliseconds(shell, command, expected) for _ in range(11)][1:]
            table(f"`{command}`", samples, ["bash -c"])


def first(backends: list[str], folder: Path) -> None:
    samples: Samples = collections.defaultdict(list)
    Policy().check("echo hi")
    for _ in range(7):
        for name in backends:
            with Sandbox(name) as box:
                samples[f"{name}, of a sandbox"].append(milliseconds(shell_of(box), "echo hi", "hi\n"))
            said = subprocess.check_output([sys.executable, "-c", FIRST_OF_A_PROCESS, name])
            samples[f"{name}, of a process"].append(float(said))
        samples["bash -c"].append(milliseconds(functools.partial(bash, folder), "echo hi", "hi\n"))
    table("The first command, `echo hi`", samples, ["bash -c"])


def loops(backends: list[str], folder: Path) -> None:
    for number in range(200):
        (folder / f"{number}.csv").write_text("a,1\nb,2\n")
    files = list(folder.iterdir())
    for name in backends:
        with Sandbox(name, files=files) as box, Sandbox(name, files=files, policy=Policy(["*"])) as plain:
            for command in LOOPS:
                samples: Samples = collections.defaultdict(list)
                expected = bash(folder, command)
                for _ in range(5):
                    samples["checked"].append(milliseconds(shell_of(box), command, expected))
                    samples["unchecked"].append(milliseconds(shell_of(plain), command, expected))
                table(f"`{command}` over 200 files, on {name}", samples, ["unchecked"])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (simple, first, loops)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--backends", nargs="+", choices=NAMES, default=list(NAMES))
    chosen = parser.parse_args()
    for part in chosen.only:
        with tempfile.TemporaryDirectory() as name:
            parts[part](chosen.backends, Path(name))
