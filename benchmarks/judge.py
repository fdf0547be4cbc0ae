"""Times `pool.judge`, at ten cases a program, beside an unsandboxed `python -I -S` for each case.

The programs are a few contest exercises, and with --humaneval the data set's reference solutions, whose tests
are run ten times each. Both sides work on the same number of programs at once, and every result is checked.
"""

import functools
import gzip
import json
import math
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import Samples, argument_parser, table, timed

from sandbox import Case, Pool
from sandbox.backends import NAMES

CASES = 10
Batch = list[tuple[str, list[Case]]]
# Each reads a line of numbers. Beside it is another way to its answer.
EXERCISES: dict[str, Callable[[list[int]], object]] = {
    "print(sum(map(int, input().split())))": sum,
    "print(len(set(open(0).read().split())))": lambda numbers: len(set(numbers)),
    """
import sys
def main():
    best = 0
    for word in sys.stdin.buffer.read().split():
        best = max(best, int(word))
    print(best)
main()
""": max,
    """
import heapq
heap = list(map(int, input().split()))
heapq.heapify(heap)
print(sum(heapq.heappop(heap) for _ in range(3)))
""": lambda numbers: sum(sorted(numbers)[:3]),
    """
from collections import Counter
print(Counter(input().split()).most_common(1)[0][1])
""": lambda numbers: max(map(numbers.count, numbers)),
    """
import math
from functools import reduce
print(reduce(lambda a, b: a * b // math.gcd(a, b), map(int, input().split())))
""": lambda numbers: math.lcm(*numbers),
}


def exercises(count: int) -> Batch:
    draw = random.Random(0)
    batch = []
    for index in range(count):
        source, answer = list(EXERCISES.items())[index % len(EXERCISES)]
        inputs = [draw.choices(range(1, 100), k=50) for _ in range(CASES)]
        batch.append((source, [Case(" ".join(map(str, each)), str(answer(each))) for each in inputs]))
    return batch


def humaneval(folder: Path, count: int) -> Batch:
    with gzip.open(folder / "HumanEval.jsonl.gz", "rt", encoding="utf-8") as file:
        tasks = random.Random(0).sample([json.loads(line) for line in file], count)
    program = "{prompt}{canonical_solution}"
    test = "{test}\ncheck({entry_point})"
    return [(program.format(**task), [Case(test=test.format(**task))] * CASES) for task in tasks]


def passes_unsandboxed(source: str, cases: list[Case]) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".py", encoding="utf-8") as file:
        file.write(f"{source}\n{cases[0].test or ''}")
        file.flush()
        command = [sys.executable, "-I", "-S", file.name]
        for case in cases:
            ran = subprocess.run(command, input=case.stdin, capture_output=True, text=True)
            if ran.returncode or case.expected not in (None, ran.stdout.strip()):
                return False
    return True


def unsandboxed(batch: Batch, size: int) -> list[bool]:
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(lambda each: passes_unsandboxed(*each), batch))


def judged(pool: Pool, batch: Batch) -> list[bool]:
    programs, cases = zip(*batch, strict=True)
    return [verdict.passed for verdict in pool.judge(programs, cases, progress=False)]


if __name__ == "__main__":
    parser = argument_parser(__doc__, backends=NAMES)
    parser.add_argument("--humaneval", type=Path, help="a folder that holds HumanEval.jsonl.gz")
    parser.add_argument("--programs", type=int, default=24)
    parser.add_argument("--size", type=int, default=2, help="how many programs run at once")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    batches = {"exercises": exercises(options.programs)}
    if options.humaneval:
        batches["HumanEval"] = humaneval(options.humaneval, options.programs)
    pools = {backend: Pool(options.size, backend=backend) for backend in options.backends}
    for title, batch in batches.items():
        ways = {"no sandbox": functools.partial(unsandboxed, batch, options.size)}
        ways |= {backend: functools.partial(judged, pool, batch) for backend, pool in pools.items()}
        samples: Samples = {name: [] for name in ways}
        for _ in range(options.rounds):
            for name, way in ways.items():
                samples[name].append(timed(way, all, name) / len(batch))
        table(f"{title}: one program with {CASES} cases", samples, ["no sandbox"])
    for pool in pools.values():
        pool.close()
