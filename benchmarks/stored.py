"""What a name costs a sandbox: its calls, the time until a change is stored, and closing and opening it.

python benchmarks/stored.py [--backend NAME]
"""

import tempfile
import time
from collections import defaultdict

from measure import (
    ANSWER,
    Samples,
    Stopwatch,
    argument_parser,
    check,
    equals,
    table,
    timed,
)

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
                burst = [timed(lambda: box.python(CALL).value, equals(ANSWER)) for _ in range(500)]  # noqa: B023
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
        box.python("import math; n += 1")
        with Stopwatch() as storing:
            while stored.head() == before:
                time.sleep(0.005)
        times["from a change until it is stored"].append(storing.milliseconds)
        times["close"].append(timed(box.close))
        with Stopwatch() as opening:
            box = Sandbox(backend, name="life", store=store)
            value = box.python("import math; n").value
        check(value, equals(str(number)), "the opened session")
        times["open, to the first result"].append(opening.milliseconds)
    box.delete()
    table(f"A named session with {state}", times, [])


def main() -> None:
    backend = argument_parser(__doc__, backend=True).parse_args().backend
    with tempfile.TemporaryDirectory() as folder:
        for state in STATES:
            calls(backend, Store(folder), state)
            life(backend, Store(folder), state)


if __name__ == "__main__":
    main()
