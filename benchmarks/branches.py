"""What a large state costs: forks, saving and loading, a conversation's turns, and a loop over old objects.

python benchmarks/branches.py [--backend NAME] [--state NAME] [--only PART ...] [--rounds N]
"""

import contextlib
import os
import pickle
import subprocess
import tempfile
import time
from collections import defaultdict
from typing import Any

from measure import Samples, Stopwatch, argument_parser, by_name, check, equals, table, timed

from sandbox import Sandbox, backends
from sandbox.guest.linux import processes

_START = "import numpy as np, pandas as pd; rng = np.random.default_rng(1); n = 0\n"
# Each makes a frame of about 200 MB.
STATES = {
    "numbers": _START + "df = pd.DataFrame(rng.random((2_500_000, 10))).add_prefix('c')",
    "mixed": _START
    + """rows = 4_000_000
df = pd.DataFrame({
    'c0': rng.random(rows),
    'count': rng.integers(0, 1000, rows),
    'when': pd.Timestamp('2020-01-01') + pd.to_timedelta(np.arange(rows), 's'),
    'city': pd.Series(['Lisbon', 'Oslo', 'Montevideo', 'Kyoto']).take(rng.integers(0, 4, rows)).array,
    'kind': pd.Categorical.from_codes(rng.integers(0, 3, rows), ['a', 'b', 'c']),
    'price': rng.random(rows),
})""",
}
USE = "repr([df['c0'].sum(), *df.iloc[-1]])"
DIGEST = "int(pd.util.hash_pandas_object(df).sum())"
DICTS = "rows = [{'id': n, 'name': f'row {n}', 'price': n / 2} for n in range(500_000)]"
LOOP = "total = 0\nfor row in rows:\n    total += row['price']\nprint(total)"
FORKS = 16
PICKLE = "pickle to a file and back"


def frame_here(state: str) -> tuple[Any, str]:
    """Returns the frame, made with no sandbox, and what USE must give."""
    variables: dict[str, Any] = {}
    exec(state, variables)
    return variables["df"], repr(eval(USE, variables))


def pickle_and_back(frame: Any) -> float:
    with tempfile.TemporaryFile() as file, Stopwatch() as watch:
        pickle.dump(frame, file)
        file.seek(0)
        copy = pickle.load(file)
    check(copy, frame.equals, "pickle")
    return watch.milliseconds


def megabytes_in_use() -> float:
    """Returns the memory of all local sandboxes and templates, with the machine's shared memory."""

    def kilobytes(path: str, field: str) -> int:
        return int((processes.read(path).partition(f"\n{field}:".encode())[2] or b"0").split()[0])

    # A standby that is forked during the count would take half of its parent's pages out of it.
    time.sleep(0.5)
    total = kilobytes("/proc/meminfo", "Shmem")  # a snapshot's unread pages are in no process
    for pid, *_ in processes.descendants(os.getpid()):
        total += kilobytes(f"/proc/{pid}/smaps_rollup", "Pss_Anon") + kilobytes(
            f"/proc/{pid}/status", "VmPTE"
        )
    return total / 1024


def forks(backend: str, state: str, rounds: int) -> None:
    frame, expected = frame_here(state)
    times: Samples = defaultdict(list)
    memory: Samples = defaultdict(list)
    for _ in range(rounds):
        times[PICKLE].append(pickle_and_back(frame))
        backends.end_unused_templates()  # so that each round pays for its own
        at_first = megabytes_in_use()
        with Sandbox(backend) as box:
            box.python(state)
            memory["the sandbox"].append((with_one := megabytes_in_use()) - at_first)
            for name in f"{FORKS} forks, each used and closed", "the same again":
                with Stopwatch() as watch, contextlib.ExitStack() as closing:
                    twins = [closing.enter_context(twin) for twin in box.fork(count=FORKS)]
                    values = [twin.python(USE).value for twin in twins]
                check(values, equals([expected] * FORKS), "the forks")
                times[name].append(watch.milliseconds)
            with contextlib.ExitStack() as closing:
                for twin in box.fork(count=FORKS):
                    closing.enter_context(twin).python(USE)
                memory[f"its {FORKS} forks"].append(megabytes_in_use() - with_one)
                check(twin.python(DIGEST).value, equals(box.python(DIGEST).value), "a fork's whole frame")
    table(f"Forks on {backend}", times, [PICKLE])
    if backend != "docker":  # whose processes are not ours
        table("Their memory", memory, ["the sandbox"], "MB")


def files(backend: str, state: str, rounds: int) -> None:
    frame, expected = frame_here(state)
    times: Samples = defaultdict(list)
    for _ in range(rounds):
        times[PICKLE].append(pickle_and_back(frame))
        backends.end_unused_templates()
        with tempfile.TemporaryDirectory() as folder, Sandbox(backend) as box:
            box.python(state)
            times["save"].append(timed(lambda: box.save(f"{folder}/session"), equals({})))
            with Stopwatch() as loading:
                loaded = Sandbox.load(f"{folder}/session", backend)
            with loaded:
                check(loaded.python(USE).value, equals(expected), "the loaded session")
        times["load"].append(loading.milliseconds)
        times["both"].append(times["save"][-1] + loading.milliseconds)
    table(f"Saving and loading on {backend}", times, [PICKLE])


def turns(backend: str, state: str, rounds: int) -> None:
    from langgraph.checkpoint.memory import InMemorySaver
    from wide import Relay

    from sandbox.agent import create_sandbox_agent

    agent = create_sandbox_agent(Relay(), backend=backend, checkpointer=InMemorySaver())
    setups = {"no frame": "n = 0", "pandas, but no frame": _START, "beside the frame": state}

    def turn(thread: str, code: str) -> str:
        config = {"configurable": {"thread_id": thread}}
        return str(agent.invoke({"messages": code}, config)["messages"][-1].text)

    for thread, setup in setups.items():
        turn(thread, f"exec({setup!r})")
    times: Samples = defaultdict(list)
    for first in range(0, 8 * rounds, 8):
        for thread in setups:  # in a row, so that each turn waits for the save of the one before
            burst = [
                timed(lambda: turn(thread, "n += 1; n"), equals(str(first + step)))  # noqa: B023
                for step in range(1, 9)
            ]
            times[thread] += burst[2:]
    table(f"A small turn with a thread_id on {backend}", times, list(setups)[:2])


def loop(backend: str, state: str, rounds: int) -> None:
    from jupyter_client.manager import run_kernel

    times: Samples = defaultdict(list)
    with Sandbox(backend) as box, run_kernel(stderr=subprocess.DEVNULL) as kernel:

        def in_jupyter(code: str) -> str:
            seen: list[dict[str, Any]] = []
            kernel.execute_interactive(code, output_hook=seen.append, timeout=60)
            return "".join(message["content"].get("text", "") for message in seen)

        runs = {"Jupyter": in_jupyter, "Sandcell": lambda code: box.python(code).stdout}
        for run in runs.values():
            run(DICTS)
        for _ in range(3 * rounds):
            for name, run in runs.items():
                times[name].append(timed(lambda: run(LOOP), equals("62499875000.0\n")))  # noqa: B023
    table(f"A read-only loop over 500,000 dicts on {backend}", times, ["Jupyter"])


PARTS = by_name(forks, files, turns, loop)


def main() -> None:
    parser = argument_parser(__doc__, parts=PARTS, backend=True)
    parser.add_argument("--state", choices=list(STATES), default="numbers")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for part in arguments.only:
        PARTS[part](arguments.backend, STATES[arguments.state], arguments.rounds)


if __name__ == "__main__":
    main()
