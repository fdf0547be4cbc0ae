"""Simple commands beside `bash -c`, first commands, and what checking a loop's words costs.

python benchmarks/terminal.py [--only simple first loops] [--backends NAME ...]

All sides run in turns, and every output is checked.
"""

import collections
import contextlib
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from measure import (
    Samples,
    argument_parser,
    by_name,
    equals,
    table,
    timed,
)

from sandbox import Policy, Pool, Sandbox
from sandbox.backends import NAMES

SIMPLE = {"echo hi": "hi\n", "ls": "f\n", "cat f | wc -l": "2\n"}
LOOPS = [
    'for f in *.csv; do wc -l "$f"; done',
    'for f in *.csv; do echo "$f: $(wc -l < "$f")"; done',
    'for f in *.csv; do head -n 1 "$f" | cut -d, -f1; done',
    'for f in *.csv; do [ -s "$f" ] && echo "${f%.csv}"; done',
]
FIRST_OF_A_PROCESS = """import sys
sys.path.insert(0, sys.argv[2])
from measure import equals, timed
from sandbox import Sandbox
with Sandbox(sys.argv[1]) as box:
    print(timed(lambda: box.shell("echo hi").stdout, equals("hi\\n")))"""
Shell = Callable[[str], str]


def timed_command(shell: Shell, command: str, expected: str) -> float:
    return timed(lambda: shell(command), equals(expected), command)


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
                    samples[name] += [timed_command(shell, command, expected) for _ in range(11)][1:]
            table(f"`{command}`", samples, ["bash -c"])


def first(backends: list[str], folder: Path) -> None:
    samples: Samples = collections.defaultdict(list)
    Policy().check("echo hi")
    for _ in range(7):
        for name in backends:
            with Sandbox(name) as box:
                samples[f"{name}, of a sandbox"].append(timed_command(shell_of(box), "echo hi", "hi\n"))
            said = subprocess.check_output(
                [sys.executable, "-c", FIRST_OF_A_PROCESS, name, Path(__file__).parent]
            )
            samples[f"{name}, of a process"].append(float(said))
        samples["bash -c"].append(timed_command(functools.partial(bash, folder), "echo hi", "hi\n"))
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
                    samples["checked"].append(timed_command(shell_of(box), command, expected))
                    samples["unchecked"].append(timed_command(shell_of(plain), command, expected))
                table(f"`{command}` over 200 files, on {name}", samples, ["unchecked"])


if __name__ == "__main__":
    parts = by_name(simple, first, loops)
    chosen = argument_parser(__doc__, parts=parts, backends=NAMES).parse_args()
    for part in chosen.only:
        with tempfile.TemporaryDirectory() as name:
            parts[part](chosen.backends, Path(name))
