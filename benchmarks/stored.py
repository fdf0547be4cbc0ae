"""What a name costs a sandbox: its calls, the time until a change is stored, and closing and opening it.

python benchmarks/stored.py [--backend NAME]
"""

import argparse
import tempfile
import time
from collections import defaultdict

from measure import Samples, table
from server import timed

from sandbox import Sandbox, Store

PLAIN, NAMED = "no name", "named"
STATES = {
    "a small state": "n = 0",
    "a 200 MB frame": "import numpy, pandas; df = pandas.DataFrame(numpy.random.rand(2_500_000, 10)); n = 0",
}
CALL = "import math; n += 1; math.floor(6.5) * 7"


def calls(backend: str, store: Store, state: str) -> None:
    times: Samples = defaultdict(list)
    with Sandbox(backend) as plain, Sandbox(backend, name="calls", store=store) as named:
        boxes = {PLAIN: plain, NAMED: named}
        for box in boxes.values():
            box.python(STATES[state])
        named.flush()
        for _ in range(5):  # in turns, so that both meet the same noise
            for name, box in boxes.items():
                burst = [timed(lambda: box.python(CALL).value, "42") for _ in range(500)]  # noqa: B023
                times[name].append(sum(burst) / len(burst))
            named.flush()
        named.delete()
    table(f"The mean of 500 calls in a row, with {state}", times, [PLAIN])


def life(backend: str, store: Store, state: str) -> None:
    times: Samples = defaultdict(list)
    stored = store.conversation("life")
    box = Sandbox(backend, name="life", store=store)
    box.python(STATES[state])
    box.flush()
    for number in range(1, 6):
        box.flush()
        before = stored.head()
        box.python("n += 1")
        began = time.perf_counter()
        while stored.head() == before:
            time.sleep(0.005)
        times["from a change until it is stored"].append((time.perf_counter() - began) * 1000)
        began = time.perf_counter()
        box.close()
        times["close"].append((time.perf_counter() - began) * 1000)
        began = time.perf_counter()
        box = Sandbox(backend, name="life", store=store)
        timed(lambda: box.python("n").value, str(number))  # noqa: B023
        times["open, to the first result"].append((time.perf_counter() - began) * 1000)
    box.delete()
    table(f"A named session with {state}", times, [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="bubblewrap")
    backend = parser.parse_args().backend
    with tempfile.TemporaryDirectory() as folder:
        for state in STATES:
            calls(backend, Store(folder), state)
            life(backend, Store(folder), state)


if __name__ == "__main__":
    main()
