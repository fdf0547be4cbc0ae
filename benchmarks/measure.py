"""What the benchmarks share."""

import statistics
from collections.abc import Iterable

Samples = dict[str, list[float]]


def table(title: str, samples: Samples, against: Iterable[str], unit: str = "ms") -> None:
    against = list(against)
    print(
        f"\n### {title}\n\n| | n | median {unit} | p99 {unit} |" + "".join(f" × {name} |" for name in against)
    )
    print("| --- " * (4 + len(against)) + "|")
    for name, values in samples.items():
        median, p99 = statistics.median(values), sorted(values)[int(len(values) * 0.99)]
        ratios = "".join(f" {median / statistics.median(samples[other]):.3g} |" for other in against)
        print(f"| {name} | {len(values)} | {median:.2f} | {p99:.2f} |{ratios}", flush=True)
