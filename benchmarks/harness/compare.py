"""Compares files of results from setups.py with the first: `python compare.py BASE.jsonl OTHER.jsonl...`."""

import json
import random
import statistics
import sys
from pathlib import Path
from typing import Any

Records = dict[str, dict[str, Any]]


def read(path: Path) -> Records:
    return {record["task"]: record for record in map(json.loads, path.read_bytes().splitlines())}


def interval(changes: list[int]) -> str:
    """Returns the 95% interval of the gain in points, by a bootstrap over the questions."""
    draw = random.Random(0).choices
    means = [100 * statistics.fmean(draw(changes, k=len(changes))) for _ in range(10_000)]
    low, *_, high = statistics.quantiles(means, n=40)
    return f"{low:+.1f} to {high:+.1f}"


def compare(base: Records, other: Records) -> None:
    shared = [task for task in base if task in other]

    def totals(key: str) -> str:
        before, after = (sum(records[task][key] for task in shared) for records in (base, other))
        return f"{after:,.0f} against {before:,.0f} ({after / before:.2f})"

    changes = [other[task]["right"] - base[task]["right"] for task in shared]
    print(f"  right of {len(shared)}: {totals('right')}")
    print(f"  won {changes.count(1)}, lost {changes.count(-1)}", end=", ")
    print(f"{100 * statistics.fmean(changes):+.1f} points ({interval(changes)})")
    print(f"  reply tokens: {totals('reply_tokens')}\n  seconds: {totals('seconds')}")
    votes: dict[tuple[int, int], list[bool]] = {}
    for record in other.values():
        if tries := record["tries"]:
            votes.setdefault((tries["agreed"], tries["ran"]), []).append(record["right"])
    for (agreed, ran), rights in sorted(votes.items()):
        print(f"  {agreed} of {ran} tries agreed: {sum(rights)} of {len(rights)} right")


if __name__ == "__main__":
    first, *others = map(Path, sys.argv[1:])
    for path in others:
        print(path.stem)
        compare(read(first), read(path))
