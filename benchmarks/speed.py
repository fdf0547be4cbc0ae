"""Measures Sandcell and its peers side by side, and prints the tables of docs/performance.md."""

import argparse
import collections
import contextlib
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peers
from measure import Samples, table

from sandbox import Pool, Sandbox, backends
from sandbox.backends import NAMES
from sandbox.guest.linux import processes

SMALL = "print(6 * 7)"
FORKING = "import operator; print(operator.mul(6, 7))"  # no replay can stand in for its standby
IMPORT = f"import pandas; {SMALL}"
WITH_PANDAS = "import pandas; print(pandas.Series([40, 2]).sum())"
LOCAL = ("bubblewrap", "restricted")
FRAME = "import numpy as np, pandas as pd\nframe = pd.DataFrame(np.ones((12_500_000, 10)), copy=False)"
HEAVY = """
import time
class Body:
    def __init__(self): self._x = 0
    def move(self, step): self._x += step % 7
def work():
    body, counts = Body(), {}
    for n in range(1_000_000):
        body.move(n)
        counts[n % 1000] = counts.get(n % 1000, 0) + len("{}".format(n))
    return sorted(counts.items(), key=lambda pair: pair[1])
started = time.perf_counter(); work(); print(time.perf_counter() - started)"""
OURS = {name: functools.partial(peers.sandcell, name) for name in NAMES}
Start = Callable[[], contextlib.AbstractContextManager[peers.Run]]


def timed(run: peers.Run, code: str = SMALL) -> float:
    started = time.perf_counter()
    output = run(code)
    elapsed = time.perf_counter() - started
    if output.strip() != "42":
        raise SystemExit(f"A wrong result cannot be timed: {output!r}")
    return elapsed * 1000


def first_result(start: Start, code: str = SMALL) -> float:
    with contextlib.ExitStack() as stack:
        return timed(lambda code: stack.enter_context(start())(code), code)


def series(run: peers.Run, count: int, pause: float = 0, code: str = SMALL) -> list[float]:
    return [time.sleep(pause) or timed(run, code) for _ in range(count)]


def calls() -> None:
    quick = {**OURS, "Jupyter": peers.jupyter, "Monty": peers.monty}
    slow = {
        "docker exec": peers.docker_exec,
        "ShellToolMiddleware": peers.shell_tool,
        "llm-sandbox": peers.llm_sandbox,
        "new CPython": peers.cpython,
    }
    with contextlib.ExitStack() as stack:
        runs = {name: stack.enter_context(start()) for name, start in (quick | slow).items()}
        forking = [*OURS, "Jupyter"]
        for kind, code, names in (("that only computes", SMALL, runs), ("that forks", FORKING, forking)):
            samples: Samples = {name: [] for name in names}
            spaced: Samples = {name: [] for name in names if name in quick}
            for _ in range(10):  # in turns, so that a busy moment falls on all alike
                for name in samples:
                    samples[name] += series(runs[name], 101 if name in quick else 6, 0, code)[1:]
                for name in spaced:
                    spaced[name] += series(runs[name], 4, 0.1, code)
            table(f"A small call {kind}, back to back", samples, ["Jupyter"])
            table(f"A small call {kind}, 100 ms apart", spaced, ["Jupyter"])


def loaded() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(10_000):
            Path(folder, f"{number}.txt").write_text("x")
        for name, start in OURS.items():
            with start() as empty, start(files=[folder]) as files, start() as frame:
                if "printed nothing" not in (loading := frame(FRAME)):
                    raise SystemExit(loading)
                runs = {"empty": empty, "10,000 files": files, "1 GB frame": frame}
                for kind, code, pause in (
                    ("that only computes, back to back", SMALL, 0),
                    ("that forks, back to back", FORKING, 0),
                    ("that forks, 100 ms apart", FORKING, 0.1),
                ):
                    count = 21 if pause else 201
                    samples = {case: series(run, count, pause, code)[1:] for case, run in runs.items()}
                    table(f"On {name}, a small call {kind}", samples, ["empty"])


def starts() -> None:
    cold = {
        **OURS,
        "Jupyter": peers.jupyter,
        "docker run": peers.docker_run,
        "llm-sandbox": peers.llm_sandbox,
    }
    cold |= {"Monty": peers.monty, "sandlock": peers.sandlock}
    cold |= {"new CPython": peers.cpython, "python -I -S": peers.bare_cpython}
    samples: Samples = collections.defaultdict(list)
    for _ in range(15):
        for name, start in cold.items():
            backends.end_unused_templates()
            samples[name].append(first_result(start))
            if name in LOCAL:
                samples[f"{name}, with a template"].append(first_result(start))
    table("From nothing to the first result", samples, ["Jupyter", "python -I -S"])


def pools() -> None:
    samples: Samples = collections.defaultdict(list)
    for name in NAMES:
        with Pool(2, preload=["pandas"], backend=name) as pool:
            for _ in range(10):
                while pool.warm < 2:
                    time.sleep(0.05)
                time.sleep(0.1)
                samples[f"{name}, full"].append(
                    first_result(functools.partial(peers.from_pool, pool), IMPORT)
                )
        # With one place, and that taken, nothing can be started until the clock runs.
        with Pool(1, most=1, preload=["pandas"], backend=name) as pool:
            for _ in range(10):
                (box := pool.take()).python(SMALL)
                time.sleep(0.1)
                box.close()
                samples[f"{name}, drained"].append(
                    first_result(functools.partial(peers.from_pool, pool), IMPORT)
                )
        samples["new CPython"] += [first_result(peers.cpython, IMPORT) for _ in range(4)]
    table("From a pool to `import pandas` and a result", samples, ["new CPython"])


def batches() -> None:
    """Everyone runs four at a time. Each figure is a batch's time, divided by its length."""

    def each(work: Callable[[list[str]], Iterable[str]], code: str, count: int) -> float:
        started = time.perf_counter()
        if [output.strip() for output in work([code] * count)] != ["42"] * count:
            raise SystemExit("A wrong result cannot be timed")
        return (time.perf_counter() - started) * 1000 / count

    bare = {"python -I -S": peers.bare_cpython, "sandlock": peers.sandlock, "new CPython": peers.cpython}
    for code, preload, others, count in (
        (SMALL, [], bare, 200),
        (FORKING, [], bare, 200),
        (WITH_PANDAS, ["pandas"], {"new CPython": peers.cpython}, 100),
    ):
        samples: Samples = collections.defaultdict(list)
        for _ in range(3):
            for name in NAMES:
                with Pool(4, preload=preload, backend=name) as pool:
                    length = count if name in LOCAL else 24
                    samples[name].append(
                        each(lambda codes: [r.stdout for r in pool.map(codes)], code, length)
                    )
            for name, start in others.items():
                with start() as run, ThreadPoolExecutor(4) as threads:
                    samples[name].append(
                        each(functools.partial(threads.map, run), code, 12 if preload else count)
                    )
        table(f"`Pool.map` of `{code}`, for each snippet", samples, list(others)[:1])


def compute() -> None:
    with contextlib.ExitStack() as stack:
        runs = {name: stack.enter_context(start()) for name, start in OURS.items()}
        runs["CPython"] = stack.enter_context(peers.cpython())
        runs["the image's CPython"] = stack.enter_context(peers.docker_exec())
        samples: Samples = {name: [] for name in runs}
        for _ in range(15):
            for name, run in runs.items():
                samples[name].append(float(run(HEAVY)) * 1000)
    table("Compute-heavy code", samples, ["CPython", "the image's CPython"])


def stops() -> None:
    stubborn = "sum(range(10**11))"
    samples: Samples = {}
    for name in NAMES:
        with Sandbox(name) as box:
            box.python(FRAME.replace("12_500_000", "3_750_000"))
            results = [box.python(stubborn, timeout=0.2) for _ in range(50)]
            if {(r.status, r.state) for r in results} != {("timeout", "rolled_back")} or not box.python(
                "frame"
            ).ok:
                raise SystemExit(f"{name} lost its frame")
            samples[name] = [(result.duration - 0.2) * 1000 for result in results]
            peaks = []
            for megabytes in (1, 10_000):
                tracemalloc.start()
                flood = box.python(f"for _ in range({megabytes}): print('x' * 999_999)", timeout=300)
                peaks.append(
                    f"{tracemalloc.get_traced_memory()[1] // 1024} KB for {megabytes:,} MB ({flood.status})"
                )
                tracemalloc.stop()
            print(f"\n{name}: the host's peak allocation while printing is {' and '.join(peaks)}")
    table("Time past the timeout, for a C call that ignores signals, with a 300 MB frame", samples, [])


def sessions() -> None:
    import numpy as np
    import pandas as pd

    def clocked(work: Callable[[], object]) -> float:
        time.sleep(0.1)
        started = time.perf_counter()
        work()
        return (time.perf_counter() - started) * 1000

    def there_and_back(box: Sandbox) -> None:
        box.rewind(mark := box.checkpoint())
        marks.append(mark)

    def through_a_file() -> None:
        with open(folder / "pickle", "wb") as file:
            pickle.dump(frame, file, 5)
        with open(folder / "pickle", "rb") as file:
            pickle.load(file)

    def save_and_load(box: Sandbox) -> None:
        box.save(folder / "saved")
        opened.append(Sandbox.load(folder / "saved", box.backend))

    arrays, frame = (
        [np.random.rand(12_500_000) for _ in range(5)],
        pd.DataFrame(np.random.rand(2_500_000, 10)),
    )
    small, large, saving = (collections.defaultdict(list) for _ in range(3))
    marks, opened = [], []
    with tempfile.TemporaryDirectory() as name:
        (files := (folder := Path(name)) / "files").mkdir()
        for number in range(1000):
            (files / f"{number}.txt").write_bytes(os.urandom(2000))
        for name in NAMES:
            with Sandbox(name) as box:
                for _ in range(20):
                    small[f"{name}, a small call"].append(clocked(lambda: box.python(FORKING)))
                    small[f"{name}, checkpoint"].append(clocked(lambda: marks.append(box.checkpoint())))
                    marks.pop().release()
            with Sandbox(name, files=[files]) as box:
                box.python("import numpy as np\narrays = [np.random.rand(12_500_000) for _ in range(5)]")
                for _ in range(5):  # with no other mark, so each copies every file
                    large[name].append(clocked(lambda: there_and_back(box)))
                    marks.pop().release()
                    large["pickle"].append(clocked(lambda: pickle.loads(pickle.dumps(arrays, 5))))
            with Sandbox(name) as box:
                box.python(
                    "import numpy as np, pandas as pd\nframe = pd.DataFrame(np.random.rand(2_500_000, 10))"
                )
                for _ in range(3):
                    saving[name].append(clocked(lambda: save_and_load(box)))
                    opened.pop().close()
                    saving["pickle"].append(clocked(through_a_file))
                    saving[f"{name}, a start and importing pandas"].append(
                        clocked(
                            lambda name=name: (
                                opened.append(Sandbox(name)),
                                opened[0].python("import pandas"),
                            )
                        )
                    )
                    opened.pop().close()
                box.save_to(store := BlockSizes())
                size = sum(store.values())
                box.python("small = 1")
                box.save_to(store)
                print(f"\n{name}: saving again added {sum(store.values()) - size:,} bytes to {size:,}")
    table("A checkpoint of a small session", small, [f"{NAMES[1]}, a small call"])
    table("Checkpoint and rewind, with 500 MB of arrays and 1,000 files", large, ["pickle"])
    table("Save and load of a 200 MB frame", saving, ["pickle"])


class BlockSizes(dict[str, int]):
    has = dict.__contains__

    def put(self, name: str, data: bytes) -> None:
        self[name] = len(data)


def memory() -> None:
    def share(pid: int) -> float:
        return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0]) / 1024

    samples: Samples = {}
    for name in NAMES:
        backends.end_unused_templates()
        with Sandbox(name) as box:
            box.python(SMALL)
            time.sleep(0.5)
            pids = [process.pid for process in processes.descendants(os.getpid()) if process.alive]
            if name == "docker":
                api = peers.docker.from_env().api
                (container,) = api.containers(filters={"label": f"sandcell={os.getpid()}"})
                init = api.inspect_container(container)["State"]["Pid"]
                pids = [init, *(process.pid for process in processes.descendants(init) if process.alive)]
            samples[name] = [sum(map(share, pids))]
    table("An idle sandbox, all its processes (proportional set size; needs root)", samples, [], "MB")


def command() -> None:
    program = str(Path(sys.executable).with_name("sandcell"))
    commands = {name: [program, "python", "--backend", name, SMALL] for name in NAMES}
    commands["import create_agent"] = [
        sys.executable,
        "-c",
        f"from langchain.agents import create_agent; {SMALL}",
    ]
    samples: Samples = {name: [] for name in commands}
    for _ in range(15):
        for name, words in commands.items():
            samples[name].append(timed(lambda _, words=words: subprocess.check_output(words, text=True)))
    table("`sandcell python`, whole process", samples, ["import create_agent"])


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (memory, calls, loaded, starts, pools, batches, compute, command, stops, sessions)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for chosen in parser.parse_args().only:
        parts[chosen]()
