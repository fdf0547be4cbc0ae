"""What checking each program's final words costs: loops over 200 files, against unchecked bash.

python benchmarks/terminal.py [BACKEND ...]

Both sides run in the same kind of sandbox, in turns. The figures are medians.
"""

import statistics
import sys
import time

from sandbox import Policy, Sandbox
from sandbox.backends import NAMES

COMMANDS = [
    "echo hi",
    "ls",
    'for f in *.csv; do wc -l "$f"; done',
    'for f in *.csv; do echo "$f: $(wc -l < "$f")"; done',
    'for f in *.csv; do head -n 1 "$f" | cut -d, -f1; done',
    'for f in *.csv; do [ -s "$f" ] && echo "${f%.csv}"; done',
]


def milliseconds(box: Sandbox, command: str) -> float:
    start = time.perf_counter()
    result = box.shell(command)
    assert result.ok, result.observation
    return (time.perf_counter() - start) * 1000


def main() -> None:
    for backend in sys.argv[1:] or NAMES:
        with Sandbox(backend) as checked, Sandbox(backend, policy=Policy(allow=["*"])) as plain:
            for box in (checked, plain):
                for number in range(200):
                    box.write_file(f"{number}.csv", "a,1\nb,2\n")
            for command in COMMANDS:
                times = [(milliseconds(checked, command), milliseconds(plain, command)) for _ in range(9)]
                ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
                print(f"{backend:11}{ours:7.1f} ms {theirs:7.1f} ms {ours / theirs:5.2f} times   {command}")


if __name__ == "__main__":
    main()
