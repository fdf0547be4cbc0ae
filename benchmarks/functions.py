"""Times a million rows from a host function, beside writing and reading the same rows as Arrow.

python benchmarks/functions.py [--backend NAME] [--rounds N]

The Arrow side runs in one process. It turns the rows into a table, writes that to a file, reads the file,
and turns the table back into what the rows were. The two sides take turns.
"""

import tempfile
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from measure import Stopwatch, argument_parser, check, equals, table, timed

from sandbox import Limits, Sandbox

ROWS = 1_000_000
OURS, ARROW = "from a host function", "as Arrow"


def make_frame():
    numbers = np.arange(ROWS)
    return pd.DataFrame(
        {
            "id": numbers,
            "price": numbers / 100,
            "customer": [f"customer {n % 50_000}" for n in range(ROWS)],
            "at": pd.date_range("2024", periods=ROWS, freq="s", tz=UTC),
        }
    )


def make_tuples():
    start = datetime(2024, 1, 1, tzinfo=UTC)
    return [
        (n, Decimal(n).scaleb(-2), f"customer {n % 50_000}", start + timedelta(seconds=n))
        for n in range(ROWS)
    ]


def table_of_tuples(rows):
    return pa.table({str(column): [row[column] for row in rows] for column in range(len(rows[0]))})


def tuples_of_table(arrow):
    return list(zip(*(column.to_pylist() for column in arrow.columns), strict=True))


# How each is made, made into a table, and made back.
KINDS = {
    "a pandas frame": (make_frame, pa.Table.from_pandas, pa.Table.to_pandas),
    "an Arrow table": (lambda: pa.Table.from_pandas(make_frame()), lambda it: it, lambda it: it),
    "tuples with Decimal": (make_tuples, table_of_tuples, tuples_of_table),
}


def through_arrow(rows, to_table, from_table, path):
    arrow = to_table(rows)
    with pa.OSFile(path, "wb") as file, pa.ipc.new_file(file, arrow.schema) as writer:
        writer.write_table(arrow)
    with pa.OSFile(path) as file:
        return from_table(pa.ipc.open_file(file).read_all())


def compare(backend, rounds, rows, to_table, from_table):
    def query():
        return rows

    times = {OURS: [], ARROW: []}
    limits = Limits(timeout=120)
    with Sandbox(backend, functions=[query], limits=limits) as box, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.arrow")
        for _ in range(rounds + 1):
            times[OURS].append(
                timed(lambda: box.python("rows = query(); len(rows)").value, equals(str(ROWS)))
            )
            box.python("del rows")
            box.python("pass")  # the standby that held them is gone by now
            with Stopwatch() as watch:
                back = through_arrow(rows, to_table, from_table, str(path))
            times[ARROW].append(watch.milliseconds)
            check(len(back), equals(ROWS), ARROW)
            del back
            path.unlink()
    return {name: samples[1:] for name, samples in times.items()}  # the first round imports


def main():
    parser = argument_parser(__doc__, backend=True)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name, (make, to_table, from_table) in KINDS.items():
        times = compare(arguments.backend, arguments.rounds, make(), to_table, from_table)
        table(f"A million rows as {name}", times, [ARROW])


if __name__ == "__main__":
    main()
