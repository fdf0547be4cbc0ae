"""What the manual promises, as plain data, and the pieces that a snippet is drawn from.

An action changes the model and returns the code that does the same in a sandbox. One that does not fit the
model's state, such as closing what is not open, does nothing. So what is drawn never depends on how a call went.
"""

import zlib
from dataclasses import dataclass, field

from hypothesis import strategies as st

NAMES = ("a", "b", "c")
SUMS = ("n += {}", "k = n", "n, k = k, n + {}", "n = n * {} % 1009", "for i in range({}): k += i")
# For each kind of handle: how it is opened, written, flushed and closed.
HANDLES = {
    "text": ("open({path!r}, 'w')", "{h}.write({text!r})", "{h}.flush()", "{h}.close()"),
    "append": ("open({path!r}, 'a')", "print(end={text!r}, file={h})", "{h}.flush()", "{h}.close()"),
    "binary": ("open({path!r}, 'w+b')", "{h}.write({text!r}.encode())", "{h}.flush()", "{h}.close()"),
    "csv": ("table({path!r})", "{h}[1].writerow([{text!r}.strip()])", "{h}[0].flush()", "{h}[0].close()"),
    "logging": ("logger({path!r})", "{h}.error({text!r}.strip())", "{h}.handlers[0].flush()", "{h}.handlers[0].close()"),
    "gzip": ("gzip.open({path!r}, 'wt')", "{h}.write({text!r})", "{h}.flush()", "{h}.close()"),
}  # fmt: skip
# Every loop in here and in the endings is bounded, in case a guard is missing.
PRELUDE = f"""
import csv, faulthandler, fcntl, gzip, logging, os, select, sys, threading, time
n = k = 0
def variables(): return {{name: globals()[name] for name in {NAMES} if name in globals()}}
def put(path, data, mode='wb'):
    with open(path, mode) as file: file.write(data)
def table(path):
    file = open(path, 'w', newline='')
    return file, csv.writer(file, lineterminator='\\n')
def logger(path):
    made = logging.Logger(path)
    made.addHandler(logging.FileHandler(path))
    return made
def later(path):
    for _ in range(60_000):
        if os.path.exists(path + '.go'):
            put(path + '.part', path.encode())
            return os.replace(path + '.part', path)
        time.sleep(0.01)
def ignore_interrupts():
    for _ in range(60):
        try: time.sleep(1)
        except BaseException: pass
def high_pipe(least):
    reader, writer = os.pipe()
    moved = fcntl.fcntl(writer, fcntl.F_DUPFD_CLOEXEC, least)
    os.close(writer)
    return reader, moved
def drain(reader, writer):
    os.close(writer)
    assert select.select([reader], [], [], 10)[0] and not os.read(reader, 1), 'the pipe never ended'
    os.close(reader)
"""


@dataclass
class Session:
    """What a rollback restores, and a reset drops."""

    variables: dict[str, list[int]] = field(default_factory=dict)
    numbers: dict[str, int] = field(default_factory=lambda: {"n": 0, "k": 0})
    handles: dict[str, str] = field(default_factory=dict)  # the path of each kind that is open


@dataclass
class Model:
    files: dict[str, bytes]  # of a .gz, what it unpacks to
    session: Session = field(default_factory=Session)
    # These come back from no rollback.
    threads: list[str] = field(default_factory=list)  # the file that each will write when told to
    has_pipe: bool = False
    changed: set[str] = field(default_factory=set)  # files that no result has reported yet
    unflushed: dict[str, int] = field(default_factory=dict)  # how many of a file's last bytes, in this call
    count: int = 0

    def fresh(self, pattern):
        self.count += 1
        return pattern.format(self.count)

    def put(self, path, data):
        self.files[path] = data
        self.changed.add(path)

    def lose_processes(self):
        self.threads, self.has_pipe = [], False


def content(path, data):
    """What a file holds. An archive may be unfinished, but never damaged."""
    if not path.endswith(".gz"):
        return data
    whole = b""
    while data:
        member = zlib.decompressobj(31)
        whole += member.decompress(data)
        data = member.unused_data
    return whole


@dataclass(frozen=True)
class Assign:
    name: str
    number: int
    in_place: bool = False

    def apply(self, model):
        variables = model.session.variables
        if self.in_place and self.name in variables:
            variables[self.name].append(self.number)
            return f"{self.name}.append({self.number})"
        variables[self.name] = [self.number]
        return f"{self.name} = [{self.number}]"


@dataclass(frozen=True)
class Delete:
    name: str

    def apply(self, model):
        return f"del {self.name}" if model.session.variables.pop(self.name, None) else ""


@dataclass(frozen=True)
class Write:
    """One row through a handle, which is opened if need be. A long row overflows the buffer."""

    kind: str
    flush: bool = False
    length: int = 1

    def apply(self, model):
        opening, writing, flushing, _ = HANDLES[self.kind]
        lines, handles = [], model.session.handles
        if self.kind not in handles:
            handles[self.kind] = model.fresh("log-{}.gz" if self.kind == "gzip" else "log-{}")
            lines.append("{h} = " + opening)
        path, text = handles[self.kind], model.fresh("row{}" + "." * self.length + "\n")
        model.put(path, model.files.get(path, b"") + text.encode())
        is_flushed = self.flush or self.kind == "logging"
        model.unflushed[path] = 0 if is_flushed else model.unflushed.get(path, 0) + len(text)
        lines += [writing, flushing] if self.flush else [writing]
        return "\n".join(lines).format(h=f"open_{self.kind}", path=path, text=text)


@dataclass(frozen=True)
class Close:
    kind: str

    def apply(self, model):
        if not (path := model.session.handles.pop(self.kind, None)):
            return ""
        model.unflushed[path] = 0
        return HANDLES[self.kind][3].format(h=f"open_{self.kind}")


@dataclass(frozen=True)
class Put:
    path: str
    by_rename: bool = False

    def apply(self, model):
        model.put(self.path, data := model.fresh("whole{}").encode())
        if self.by_rename:
            return f"put('part', {data}); os.replace('part', {self.path!r})"
        return f"put({self.path!r}, {data})"


@dataclass(frozen=True)
class Remove:
    path: str

    def apply(self, model):
        return "" if model.files.pop(self.path, None) is None else f"os.remove({self.path!r})"


@dataclass(frozen=True)
class StartThread:
    def apply(self, model):
        if len(model.threads) >= 3:
            return ""
        model.threads.append(path := model.fresh("late-{}"))
        return f"threading.Thread(target=later, args=[{path!r}], daemon=True).start()"


@dataclass(frozen=True)
class UsePipe:
    """Opens a pipe, or closes the one that is open and waits for its end."""

    descriptor: int

    def apply(self, model):
        model.has_pipe = not model.has_pipe
        return f"pipe = high_pipe({self.descriptor})" if model.has_pipe else "drain(*pipe)"


@dataclass(frozen=True)
class Ending:
    code: str
    status: str
    states: tuple[str, ...]
    stop: str = ""  # what the host does about it: "timeout" or "interrupt"


# Where the manual says `kept` if the code yields in time, a busy machine can make it `rolled_back`.
KEPT, ROLLED_BACK, EITHER = ("kept",), ("rolled_back",), ("kept", "rolled_back")
DISK_MB, MEMORY_MB = 4, 100
OLD, OLD_DATA = "old.bin", b"o" * 5000
_TOO_MUCH = f"bytes({DISK_MB} << 20)"
ENDINGS = {
    "finish": Ending("", "ok", KEPT),
    "raise": Ending("1 / 0", "error", KEPT),
    "exit": Ending("os._exit(1)", "crashed", ROLLED_BACK),
    "segfault": Ending("faulthandler._sigsegv()", "crashed", ROLLED_BACK),
    "timeout": Ending("time.sleep(60)", "timeout", EITHER, "timeout"),
    "deaf_timeout": Ending("ignore_interrupts()", "timeout", ROLLED_BACK, "timeout"),
    "interrupt": Ending("time.sleep(60)", "error", EITHER, "interrupt"),
    "deaf_interrupt": Ending("ignore_interrupts()", "error", ROLLED_BACK, "interrupt"),
    "memory": Ending(f"fill = b'x' * ({MEMORY_MB + 20} << 20); time.sleep(20)", "out_of_memory", ROLLED_BACK),
    "disk_new": Ending(f"put('big', {_TOO_MUCH})", "error", EITHER),
    "disk_append": Ending(f"put({OLD!r}, {_TOO_MUCH}, 'ab'); time.sleep(20)", "error", EITHER),
    "disk_overwrite": Ending(f"put({OLD!r}, {_TOO_MUCH})", "error", EITHER),
    "disk_replace": Ending(f"put('big', b''); os.replace('big', {OLD!r}); put({OLD!r}, {_TOO_MUCH})", "error", EITHER),
}  # fmt: skip

names, kinds, paths = (
    st.sampled_from(NAMES),
    st.sampled_from(list(HANDLES)),
    st.sampled_from(["p", "q", "数据"]),
)
actions = st.lists(
    st.one_of(
        st.builds(Assign, names, st.integers(0, 9), st.booleans()),
        st.builds(Write, kinds),
        st.builds(Write, kinds, st.just(True)),
        st.builds(Write, kinds, st.booleans(), st.just(9000)),
        st.builds(Delete, names),
        st.builds(Close, kinds),
        st.builds(Put, paths, st.booleans()),
        st.builds(Remove, paths),
        st.just(StartThread()),
        st.builds(UsePipe, st.sampled_from([20, 128, 700])),
    ),
    min_size=1,
    max_size=6,
)
