"""What the benchmarks share: the snippet, the timers, the arguments and the table of results."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sandbox.backends import NAMES

Samples = dict[str, list[float]]
LOCAL_BACKENDS = ("bubblewrap", "restricted")
# Every small call that is timed has an import, as a model's snippets do.
SNIPPET = "import math; print(math.floor(6.5) * 7)"
ANSWER = "42"


class Stopwatch:
    """Times a `with` block."""

    milliseconds: float

    def __enter__(self) -> Self:
        self._started = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.milliseconds = (time.perf_counter() - self._started) * 1000


def timed(
    work: Callable[[], Any], is_right: Callable[[Any], object] | None = None, name: str = "it"
) -> float:
    """Returns the milliseconds that `work` takes. Its result is checked once the clock has stopped."""
    with Stopwatch() as watch:
        result = work()
    if is_right:
        check(result, is_right, name)
    return watch.milliseconds


def check(result: object, is_right: Callable[[Any], object], name: str) -> None:
    """Ends the benchmark if a result is wrong."""
    if not is_right(result):
        raise SystemExit(f"A wrong result cannot be timed: {name} gave {repr(result)[:300]}")


def equals(expected: object) -> Callable[[object], bool]:
    return lambda result: result == expected


def is_answer(output: str) -> bool:
    return output.strip() == ANSWER


def timed_snippet(run: Callable[[str], str], code: str = SNIPPET) -> float:
    """Returns the milliseconds that `run` takes for a snippet that prints ANSWER."""
    return timed(lambda: run(code), is_answer, code)


@dataclass
class Cost:
    milliseconds: float = 0
    megabytes: float = 0  # by which the process's peak exceeded what it had before


@contextlib.contextmanager
def cost_to(process: Path) -> Iterator[Cost]:
    """Measures a block's time, and the rise in memory of the process with this folder in /proc."""

    def megabytes(field: str) -> float:
        return int((process / "status").read_text().partition(f"{field}:")[2].split()[0]) / 1024

    cost = Cost()
    (process / "clear_refs").write_text("5")  # forgets the peak
    before = megabytes("VmRSS")
    with Stopwatch() as watch:
        yield cost
    cost.milliseconds = watch.milliseconds
    cost.megabytes = megabytes("VmHWM") - before


def argument_parser(
    description: str | None,
    *,
    parts: Collection[str] = (),
    backend: bool = False,
    backends: Collection[str] = (),
) -> argparse.ArgumentParser:
    """Makes a parser with the flags that several benchmarks have.

    Args:
        parts: the choices of `--only`, which are all run by default.
        backend: whether to take one `--backend`.
        backends: the choices of `--backends`, which are all run by default.
    """
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if parts:
        parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    if backend:
        parser.add_argument("--backend", choices=NAMES, default="bubblewrap")
    if backends:
        parser.add_argument("--backends", nargs="+", choices=list(backends), default=list(backends))
    return parser


def by_name(*parts: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {part.__name__: part for part in parts}


def table(title: str, samples: Samples, against: Collection[str], unit: str = "ms") -> None:
    """Prints each row's median and p99, and its ratio to each of the rows named in `against`."""
    print(
        f"\n### {title}\n\n| | n | median {unit} | p99 {unit} |" + "".join(f" × {name} |" for name in against)
    )
    print("| --- " * (4 + len(against)) + "|")
    for name, values in samples.items():
        median = statistics.median(values)
        p99 = sorted(values)[int(len(values) * 0.99)]
        ratios = "".join(f" {median / statistics.median(samples[other]):.3g} |" for other in against)
        print(f"| {name} | {len(values)} | {median:.2f} | {p99:.2f} |{ratios}", flush=True)
