"""Measures Sandcell and its peers side by side, and prints the tables of docs/performance.md."""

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
from measure import (
    ANSWER,
    LOCAL_BACKENDS,
    SNIPPET,
    Samples,
    argument_parser,
    by_name,
    equals,
    is_answer,
    table,
    timed,
    timed_snippet,
)

from sandbox import Pool, Sandbox, backends
from sandbox.backends import NAMES
from sandbox.guest.linux import processes

IMPORT = f"import pandas; {SNIPPET}"
WITH_PANDAS = "import pandas; print(pandas.Series([40, 2]).sum())"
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


def first_result(start: Start, code: str = SNIPPET) -> float:
    with contextlib.ExitStack() as stack:
        return timed_snippet(lambda code: stack.enter_context(start())(code), code)


def series(run: peers.Run, count: int, pause: float = 0) -> list[float]:
    times = []
    for _ in range(count):
        time.sleep(pause)
        times.append(timed_snippet(run))
    return times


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
        samples: Samples = {name: [] for name in runs}
        spaced: Samples = {name: [] for name in quick}
        for _ in range(10):  # in turns, so that a busy moment falls on all alike
            for name in samples:
                samples[name] += series(runs[name], 101 if name in quick else 6)[1:]
            for name in spaced:
                spaced[name] += series(runs[name], 4, 0.1)
        table("A small call, back to back", samples, ["Jupyter"])
        table("A small call, 100 ms apart", spaced, ["Jupyter"])


def loaded() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(10_000):
            Path(folder, f"{number}.txt").write_text("x")
        for name, start in OURS.items():
            with start() as empty, start(files=[folder]) as files, start() as frame:
                if "printed nothing" not in (loading := frame(FRAME)):
                    raise SystemExit(loading)
                runs = {"empty": empty, "10,000 files": files, "1 GB frame": frame}
                for pace, count, pause in ("back to back", 201, 0), ("100 ms apart", 21, 0.1):
                    samples = {case: series(run, count, pause)[1:] for case, run in runs.items()}
                    table(f"On {name}, a small call, {pace}", samples, ["empty"])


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
            if name in LOCAL_BACKENDS:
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
                (box := pool.take()).python(SNIPPET)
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
        return (
            timed(lambda: [output.strip() for output in work([code] * count)], equals([ANSWER] * count))
            / count
        )

    bare = {"python -I -S": peers.bare_cpython, "sandlock": peers.sandlock, "new CPython": peers.cpython}
    for code, preload, others, count in (
        (SNIPPET, [], bare, 200),
        (WITH_PANDAS, ["pandas"], {"new CPython": peers.cpython}, 100),
    ):
        samples: Samples = collections.defaultdict(list)
        for _ in range(3):
            for name in NAMES:
                with Pool(4, preload=preload, backend=name) as pool:
                    length = count if name in LOCAL_BACKENDS else 24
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

    def after_a_pause(work: Callable[[], object]) -> float:
        time.sleep(0.1)
        return timed(work)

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
                    small[f"{name}, a small call"].append(after_a_pause(lambda: box.python(SNIPPET)))
                    small[f"{name}, checkpoint"].append(after_a_pause(lambda: marks.append(box.checkpoint())))
                    marks.pop().release()
            with Sandbox(name, files=[files]) as box:
                box.python("import numpy as np\narrays = [np.random.rand(12_500_000) for _ in range(5)]")
                for _ in range(5):  # with no other mark, so each copies every file
                    large[name].append(after_a_pause(lambda: there_and_back(box)))
                    marks.pop().release()
                    large["pickle"].append(after_a_pause(lambda: pickle.loads(pickle.dumps(arrays, 5))))
            with Sandbox(name) as box:
                box.python(
                    "import numpy as np, pandas as pd\nframe = pd.DataFrame(np.random.rand(2_500_000, 10))"
                )
                for _ in range(3):
                    saving[name].append(after_a_pause(lambda: save_and_load(box)))
                    opened.pop().close()
                    saving["pickle"].append(after_a_pause(through_a_file))
                    saving[f"{name}, a start and importing pandas"].append(
                        after_a_pause(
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
            box.python(SNIPPET)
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
    commands = {name: [program, "python", "--backend", name, SNIPPET] for name in NAMES}
    commands["import create_agent"] = [
        sys.executable,
        "-c",
        f"from langchain.agents import create_agent; {SNIPPET}",
    ]
    samples: Samples = {name: [] for name in commands}
    for _ in range(15):
        for name, words in commands.items():
            samples[name].append(
                timed(functools.partial(subprocess.check_output, words, text=True), is_answer)
            )
    table("`sandcell python`, whole process", samples, ["import create_agent"])


if __name__ == "__main__":
    parts = by_name(memory, calls, loaded, starts, pools, batches, compute, command, stops, sessions)
    for chosen in argument_parser(__doc__, parts=parts).parse_args().only:
        parts[chosen]()
