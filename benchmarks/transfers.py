"""Large files in and out, jobs at two sizes, and the docker backend beside its engine's own floor.

python benchmarks/transfers.py [--only large wide engine] [--backends NAME ...]

Every timed result is checked, after its clock has stopped.
"""

import asyncio
import collections
import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from measure import (
    ANSWER,
    SNIPPET,
    Samples,
    argument_parser,
    check,
    equals,
    table,
    timed,
)

from sandbox import Limits, Pool, Sandbox
from sandbox.backends import NAMES
from sandbox.backends.docker import container, engine
from sandbox.backends.jail import Spec

LARGE = 200 << 20
ROUNDS = 3
DIGEST = "import hashlib\nprint(hashlib.file_digest(open('large', 'rb'), 'sha256').hexdigest())"
CHANGE = """import glob
for name in glob.glob('many/*/*'):
    with open(name, 'a') as file:
        file.write('y')
del file"""
# A step's name, the work, and whether its result is right.
Step = tuple[str, Callable[[], Any], Callable[[Any], bool]]


def timed_step(step: Step) -> float:
    name, work, is_right = step
    return timed(work, is_right, name)


def docker(*words: object) -> str:
    return subprocess.check_output(["docker", *map(str, words)], text=True).strip()


def warm_memory() -> None:
    """A virtual machine gives free pages back to its host, which makes their next use many times slower."""
    b"x" * (3 * LARGE)


def large(backends: list[str], folder: Path) -> None:
    data = os.urandom(1 << 20) * (LARGE >> 20)
    digest, source, out = hashlib.sha256(data).hexdigest(), folder / "large", folder / "out"
    source.write_bytes(data)

    def is_out(_: object) -> bool:
        return (out / "large").read_bytes() == data

    def ours(name: str) -> Iterator[Step]:
        with Sandbox(name) as box:

            def is_in(_: object) -> bool:
                return box.python(DIGEST).stdout.strip() == digest

            yield f"{name}, add", lambda: box.add(source), is_in
            box.python("import os\nos.remove('large')")
            yield f"{name}, write_file", lambda: box.write_file("large", data), is_in
            yield f"{name}, read_file", lambda: box.read_file("large"), equals(data)
            yield f"{name}, save_files", lambda: box.save_files(["large"], out), is_out

    def peers() -> Iterator[Step]:
        yield "a plain write", lambda: (out / "large").write_bytes(data), is_out
        with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:  # a workspace is a tmpfs too
            path = Path(file.name)
            yield "a write to a tmpfs", lambda: path.write_bytes(data), lambda _: path.read_bytes() == data
        if "docker" in backends:  # `docker cp` cannot reach a tmpfs, so this is an ordinary container
            plain = docker("run", "-d", "--pull=never", "--network=none", engine.DEFAULT_IMAGE, "sleep", 600)
            try:
                inside = f"{plain}:/tmp/large"
                yield (
                    "docker cp in",
                    lambda: docker("cp", source, inside),
                    lambda _: docker("exec", plain, "sha256sum", "/tmp/large").startswith(digest),
                )
                yield "docker cp out", lambda: docker("cp", inside, out), is_out
            finally:
                docker("rm", "--force", plain)

    samples: Samples = collections.defaultdict(list)
    for _ in range(ROUNDS):
        for steps in (*map(ours, backends), peers()):
            for step in steps:
                out.mkdir()
                warm_memory()
                samples[step[0]].append(timed_step(step))
                shutil.rmtree(out)
    table("200 MB in, and out", samples, [name for name in samples if ", " not in name])


def echo(value: Any, times: int = 1) -> Any:
    return value * times


def supervisors_peak() -> int:
    """Runs in the sandbox. In KB."""
    import os

    with open(f"/proc/{os.getppid()}/status") as status:
        return int(status.read().partition("VmHWM:")[2].split()[0])


def jobs(backend: str, folder: Path, tenths: int, peaks: dict[int, int]) -> Iterator[Step]:
    """At ten tenths, the sizes are those in the steps' names."""
    count, source, out = 1000 * tenths, folder / "many", folder / "out"
    names = [f"many/{number // 100}/{number}.txt" for number in range(count)]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x" * 100)
    limits = Limits(timeout=120, function_calls=count)
    with Sandbox(backend, limits=limits, functions=[echo]) as box, contextlib.ExitStack() as stack:

        def says(answer: object) -> Callable[[Any], bool]:
            return lambda result: result.ok and result.observation.strip() == str(answer)

        def holds(size: int, other: Sandbox = box) -> bool:
            return other.list_files() == dict.fromkeys(names, size)

        marks = []
        yield "10,000 files: add", lambda: box.add(source), lambda _: holds(100)
        yield "listed", box.list_files, lambda sizes: sizes == dict.fromkeys(names, 100)
        yield "checkpoint", lambda: marks.append(box.checkpoint()), lambda _: holds(100)
        yield "changed by a snippet", lambda: box.python(CHANGE), lambda r: set(r.files) == set(names)
        yield (
            "save_files",
            lambda: box.save_files(names, out),
            lambda s: [p.stat().st_size for p in s] == [101] * count,
        )
        yield "save", lambda: box.save(folder / "saved"), lambda missing: not missing
        yield (
            "load",
            lambda: Sandbox.load(folder / "saved", backend),
            lambda twin: holds(101, stack.enter_context(twin)),
        )
        yield "rewind", lambda: box.rewind(marks[0]), lambda _: holds(100)
        marks.pop().release()
        yield (
            "removed by a snippet",
            lambda: box.python("import shutil\nshutil.rmtree('many')"),
            lambda _: not box.list_files(),
        )
        yield "10,000 write_file", lambda: [box.write_file(name, "z") for name in names], lambda _: holds(1)
        yield (
            "10,000 read_file",
            lambda: [box.read_file(name) for name in names],
            lambda s: s == [b"z"] * count,
        )

        size = 10_000_000 * tenths
        prints = {
            "a 100 MB print": f"print('x' * {size}, 'end')",
            "the same, in lines of 1,000": f"for _ in range({size // 1000}): print('x' * 999)\nprint('end')",
            "the same, redrawn with \\r": f"print(('x' * 99 + '\\r') * {size // 100}, 'end', sep='\\n')",
            "a 100 MB value": f"'x' * {size} + 'end'",
        }
        chars = 99_000 * tenths  # an input holds at most a million
        calls = {
            "10,000 host calls": (f"sum(echo(n) for n in range({count}))", sum(range(count))),
            "1 MB to a host function, 8 MB back": (f"len(echo('x' * {chars}, 8))", 8 * chars),
            "a snippet of 1 MB": (f"len('{'x' * chars}')", chars),
        }
        stdin = b"line\n" * (600_000 * tenths)
        ways = {
            "": (box.python, box.shell),
            ", async": (
                lambda code: asyncio.run(box.apython(code)),
                lambda command, **options: asyncio.run(box.ashell(command, **options)),
            ),
        }
        for way, (python, shell) in ways.items():
            for name, code in prints.items():
                yield name + way, lambda: python(code), lambda r: r.ok and "end" in r.observation[-200:]  # noqa: B023
            for name, (code, answer) in calls.items():
                yield name + way, lambda: python(code), says(answer)  # noqa: B023
            yield "30 MB of stdin" + way, lambda: shell("wc -l", stdin=stdin), says(600_000 * tenths)  # noqa: B023
        if backend != "restricted":  # which has no /proc
            peaks[tenths] = box.call_isolated(supervisors_peak)
    shutil.rmtree(source)
    shutil.rmtree(out)


def peak_kilobytes(step: Step) -> float:
    name, work, is_right = step
    tracemalloc.start()
    result = work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    check(result, is_right, name)
    return peak / 1024


def wide(backends: list[str], folder: Path) -> None:
    backend = backends[-1] if "bubblewrap" not in backends else "bubblewrap"
    peaks: dict[int, int] = {}
    for step in jobs(backend, folder, 1, peaks):  # so that no import is timed
        timed_step(step)
    columns = [
        {step[0]: measure(step) for step in jobs(backend, folder, tenths, peaks)}
        for measure in (timed_step, peak_kilobytes)
        for tenths in (1, 10)
    ]
    print(f"\n### Jobs at two sizes, on {backend}\n")
    print("| | a tenth, ms | whole, ms | growth | the host's peak: a tenth, KB | whole, KB | growth |")
    print("| --- " * 7 + "|")
    for name in columns[0]:
        tenth, whole, low, high = (column[name] for column in columns)
        print(f"| {name} | {tenth:,.0f} | {whole:,.0f} | {whole / tenth:.1f} |", end="")
        print(f" {low:,.0f} | {high:,.0f} | {high / low:.1f} |", flush=True)
    if peaks:
        print(
            f"\nThe supervisor's peak over all these: {peaks[1]:,} KB at a tenth, {peaks[10]:,} KB in whole."
        )


def engine_floor(backends: list[str], folder: Path) -> None:
    if "docker" not in backends:
        return
    ours, spec = engine.connect(30), Spec(Limits(), [], None, None, [], {})
    body = container.request(ours, container.abilities(ours), spec, engine.DEFAULT_IMAGE)
    body |= {"Entrypoint": ["true"], "OpenStdin": False}
    body["HostConfig"]["AutoRemove"] = False

    boxes: list[Sandbox] = []

    def floor(_: object = None) -> int:
        """The very container of a sandbox, with `true` in place of Python."""
        made = ours.api.create_container_from_config(body)["Id"]
        ours.api.start(made)
        status = ours.api.wait(made)["StatusCode"]
        ours.api.remove_container(made)
        return status

    def start() -> str:
        boxes.append(Sandbox("docker"))
        return boxes[0].python(SNIPPET).stdout.strip()

    def batch() -> list[str]:
        with Pool(4, backend="docker") as pool:
            return [result.stdout.strip() for result in pool.map([SNIPPET] * 16)]

    def floors() -> list[int]:
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(floor, range(16)))

    def process(*words: str) -> Callable[[], str]:
        return lambda: subprocess.check_output(words, text=True).strip()

    program = str(Path(sys.executable).with_name("sandcell"))
    run = ["docker", "run", "--rm", "--pull=never", "--network=none", engine.DEFAULT_IMAGE]
    steps: list[Step] = [
        ("start, to the first result", start, equals(ANSWER)),
        ("close", lambda: boxes[0].close(), lambda _: boxes.pop().closed),
        ("`sandcell python`", process(program, "python", "--backend", "docker", SNIPPET), equals(ANSWER)),
        ("`docker run python3`", process(*run, "python3", "-c", SNIPPET), equals(ANSWER)),
        ("the floor", floor, equals(0)),
    ]
    samples: Samples = collections.defaultdict(list)
    batches: Samples = collections.defaultdict(list)
    for _ in range(9):
        for step in steps:
            samples[step[0]].append(timed_step(step))
    samples["start and close"] = list(map(sum, zip(*(samples[step[0]] for step in steps[:2]), strict=True)))
    for _ in range(2):
        for step in ("Pool.map", batch, equals([ANSWER] * 16)), ("the floor", floors, equals([0] * 16)):
            batches[step[0]].append(timed_step(step) / 16)
    if left := ours.api.containers(all=True, filters={"label": f"{container.LABEL}={os.getpid()}"}):
        raise SystemExit(f"{len(left)} containers were left behind")
    table("One container's life", samples, ["the floor"])
    table("For each of 16 containers, four at a time", batches, ["the floor"])


if __name__ == "__main__":
    parts = {"large": large, "wide": wide, "engine": engine_floor}
    chosen = argument_parser(__doc__, parts=parts, backends=NAMES).parse_args()
    for part in chosen.only:
        with tempfile.TemporaryDirectory() as name:
            parts[part](chosen.backends, Path(name))
