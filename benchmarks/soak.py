"""A long run of mixed calls with kills, rewinds and saves. Every result is checked against a model.

It ends with an error if a result was wrong, if anything is left behind, or if the host has grown.
"""

import collections
import copy
import dataclasses
import os
import random
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import LOCAL_BACKENDS, argument_parser
from resources import children, held, megabytes, own_megabytes

from sandbox import Limits, Mark, Result, Sandbox
from sandbox.guest.linux import kernel, processes

LIMITS = Limits(memory_mb=48, disk_mb=4, timeout=120)
PRELUDE = "import faulthandler, os, signal, time\ncount, items = 0, []"
STAGES = 10
MAX_GROWTH_MB = 2
# Each step's share of 1,000.
MIX = {
    "add": 400, "append": 200, "show": 80, "fail": 50, "ask_host": 50, "write_inside": 40, "write": 30,
    "read": 40, "command": 50, "checkpoint": 10, "rewind": 12, "save": 5, "load": 2, "fork": 1, "reset": 2,
    "crash": 10, "time_out": 5, "fill_memory": 2, "fill_disk": 2, "kill_interpreter": 5, "kill_sandbox": 2,
    "reopen": 2, "rest": 2,
}  # fmt: skip


@dataclasses.dataclass
class Model:
    count: int = 0
    items: list[int] = dataclasses.field(default_factory=list)
    files: dict[str, str] = dataclasses.field(default_factory=dict)


def double(number: int) -> int:
    return 2 * number


class User:
    """One sandbox after another, and what it must hold."""

    def __init__(self, backend: str, seed: int, folder: Path) -> None:
        self._backend, self._chance, self._path = backend, random.Random(seed), folder / f"{seed}.sandcell"
        self._saved: Model | None = None
        self._marks: list[tuple[Mark, Model]] = []
        self.steps: collections.Counter[str] = collections.Counter()
        self.wrong = 0
        self.box = Sandbox(backend, limits=LIMITS, functions=[double])
        self._begin({})

    def work(self, steps: int) -> None:
        for name in self._chance.choices(list(MIX), list(MIX.values()), k=steps):
            self.steps[name] += 1
            try:
                getattr(self, name)()
            except Exception:
                self.wrong += 1
                print(f"wrong, in {name} on {self._backend}: {traceback.format_exc()}", flush=True)
                self.reopen()

    def add(self) -> None:
        self._model.count += (number := self._number())
        self._expect(f"count += {number}\ncount", self._model.count)

    def append(self) -> None:
        self._model.items = [*self._model.items[-19:], number := self._number()]
        self._expect(f"items.append({number})\ndel items[:-20]\nsum(items)", sum(self._model.items))

    def show(self) -> None:
        result = self.box.python("print(count, items)")
        assert result.ok and result.stdout == f"{self._model.count} {self._model.items}\n", result

    def fail(self) -> None:
        self._model.count += 1
        result = self.box.python("count += 1\nraise KeyError(count)")
        assert result.state == "kept" and result.observation.endswith(f"KeyError: {self._model.count}"), (
            result
        )

    def ask_host(self) -> None:
        self._expect("double(count)", 2 * self._model.count)

    def write_inside(self) -> None:
        self._model.files[name := self._name()] = str(self._model.count)
        result = self.box.python(f"with open({name!r}, 'w') as file: file.write(str(count))\ndel file")
        assert result.ok and result.files == [name], result

    def write(self) -> None:
        self._model.files[name := self._name()] = str(self._number())
        self.box.write_file(name, self._model.files[name])

    def read(self) -> None:
        found = {name: self.box.read_file(name).decode() for name in self.box.list_files()}
        assert found == self._model.files, found

    def command(self) -> None:
        result = self.box.shell(" ".join(["cat -", *self._model.files]), stdin=(text := str(self._number())))
        assert result.ok and result.stdout == text + "".join(self._model.files.values()), result

    def checkpoint(self) -> None:
        if len(self._marks) == 3:
            self._marks.pop(0)[0].release()
        self._marks.append((self.box.checkpoint(), copy.deepcopy(self._model)))

    def rewind(self) -> None:
        if not self._marks:
            self.checkpoint()
            self.append()
        mark, model = self._chance.choice(self._marks)
        self.box.rewind(mark)
        self._model = copy.deepcopy(model)
        self._compare()

    def save(self) -> None:
        assert not (missing := self.box.save(self._path)), missing
        self._saved = copy.deepcopy(self._model)

    def load(self) -> None:
        if not self._saved:
            self.save()
        assert self._saved
        self._replace(Sandbox.load(self._path, self._backend, limits=LIMITS, functions=[double]))
        self._model = copy.deepcopy(self._saved)
        self._compare()

    def fork(self) -> None:
        self._replace(self.box.fork())
        self._compare()

    def reset(self) -> None:
        self.box.reset()
        assert self.box.python("count").undefined_name == "count"
        self._begin(self._model.files)

    def reopen(self) -> None:
        self._replace(Sandbox(self._backend, limits=LIMITS, functions=[double]))
        self._begin({})

    def crash(self) -> None:
        self._rolls_back(self.box.python("count = items = None\nfaulthandler._sigsegv()"), "crashed")

    def time_out(self) -> None:
        deaf = "signal.signal(signal.SIGINT, signal.SIG_IGN)\ncount = items = None\ntime.sleep(60)"
        self._rolls_back(self.box.python(deaf, timeout=0.25), "timeout")

    def fill_memory(self) -> None:
        self._rolls_back(self.box.python("items = b'x' * (60 << 20)\ntime.sleep(60)"), "out_of_memory")

    def fill_disk(self) -> None:
        result = self.box.python("os.truncate(os.open('big', os.O_CREAT | os.O_WRONLY), 9 << 19)")
        assert "disk limit" in result.observation and result.state != "lost", result
        self._compare()

    def kill_interpreter(self) -> None:
        """From outside, between calls."""
        inner = self.box.python("os.getpid()").value
        self.command()  # it waits for the standby; a kill before that exists is reported as a loss
        statuses = {each.pid: processes.read(f"/proc/{each.pid}/status") for each in self._processes()}
        numbers = {
            pid: text.partition(b"NSpid:")[2].partition(b"\n")[0].split() for pid, text in statuses.items()
        }
        self._kill([pid for pid, known_as in numbers.items() if known_as[-1:] == [str(inner).encode()]])
        result = self.box.python("count")  # the supervisor hears of the kill just before this call, or in it
        assert "Background work" in result.observation or result.state == "rolled_back", result
        self._compare()

    def kill_sandbox(self) -> None:
        self._kill([self._supervisor()])
        assert (result := self.box.python("count")).state == "lost", result
        self._marks = []
        self._begin({})

    def rest(self) -> None:
        """Long enough for the sandbox to fall asleep."""
        time.sleep(self._chance.uniform(0.4, 0.9))
        self._compare()

    def _begin(self, files: dict[str, str]) -> None:
        self._model = Model(files=files)
        assert (result := self.box.python(PRELUDE)).ok, result

    def _replace(self, box: Sandbox) -> None:
        self.box.close()
        self.box, self._marks = box, []
        assert not box.missing, box.missing

    def _expect(self, code: str, value: object) -> None:
        result = self.box.python(code)
        assert (result.status, result.state, result.observation) == ("ok", "kept", repr(value)), result

    def _compare(self) -> None:
        self._expect("count, items", (self._model.count, self._model.items))
        self.read()

    def _rolls_back(self, result: Result, status: str) -> None:
        assert (result.status, result.state) == (status, "rolled_back"), result
        self._compare()

    def _supervisor(self) -> int:
        return int(self.box.core.connection.channel._jail.pid)  # type: ignore[attr-defined]

    def _processes(self) -> list[processes.Process]:
        return processes.descendants(self._supervisor())

    def _kill(self, pids: list[int]) -> None:
        assert len(pids) == 1, pids
        processes.kill(pids)
        while processes.living_parent(pids[0]) is not None:
            time.sleep(0.002)

    def _number(self) -> int:
        return self._chance.randrange(10**6)

    def _name(self) -> str:
        return f"file{self._chance.randrange(4)}"


def reap_orphans() -> None:
    """We adopt what a killed supervisor leaves, so that a process which stays would be counted."""
    for pid in children():
        fields = processes.stat_of(pid)
        if fields[:2] == [b"Z", b"%d" % os.getpid()]:
            os.waitpid(pid, 0)


def soak(backends: list[str], sandboxes: int, calls: int, seed: int) -> bool:
    print(
        "| steps | s | wrong | host's memory, MB | host's descriptors | sandboxes' memory, MB | processes |"
    )
    print("| --- " * 7 + "|")
    started, sizes = time.monotonic(), []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(sandboxes) as threads:
        users = [User(backends[n % len(backends)], seed + n, Path(folder)) for n in range(sandboxes)]
        for _ in range(STAGES):
            list(threads.map(User.work, users, [-(-calls // STAGES // sandboxes)] * sandboxes))
            reap_orphans()
            steps = sum((user.steps for user in users), collections.Counter())
            wrong, now = sum(user.wrong for user in users), held()
            sizes.append((own_megabytes(), now["descriptors"]))
            print(
                f"| {steps.total():,} | {time.monotonic() - started:.0f} | {wrong} | {sizes[-1][0]:.1f} "
                f"| {sizes[-1][1]} | {megabytes(children()):.0f} | {now['processes']} |",
                flush=True,
            )
        for user in users:
            user.box.close()
    print("\n" + ", ".join(f"{name} {count:,}" for name, count in steps.most_common()))
    (memory, descriptors), (last_memory, last_descriptors) = sizes[1], sizes[-1]
    return not wrong and last_memory < memory + MAX_GROWTH_MB and last_descriptors <= descriptors


if __name__ == "__main__":
    parser = argument_parser(__doc__, backends=LOCAL_BACKENDS)
    parser.add_argument("--sandboxes", type=int, default=12, help="each on a thread of its own")
    parser.add_argument("--calls", type=int, default=200_000, help="steps, each of one call or more")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # so that no other program's folders are counted
        before = held()
        is_sound = soak(options.backends, options.sandboxes, options.calls, options.seed)
        held()
        reap_orphans()
        print(f"before: {before}\nafter:  {(after := held())}")
    raise SystemExit(not is_sound or after != before)
