"""Drawn sequences of calls, disasters and file methods, each compared with the model.

A long run, which also shrinks what it finds: SANDCELL_SEQUENCES=300 SANDCELL_SEED=7 pytest tests/stateful
To cover a new feature, add an action or an ending to model.py, or a rule here, and a line to the tour.
"""

import contextlib
import copy
import gc
import os
import signal
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from stateful import model as m
from stateful.guests import containers, descendants, parents
from support import eventually

from sandbox import Limits, Sandbox, SandboxError

SEQUENCES = int(os.environ.get("SANDCELL_SEQUENCES", 0))
SHARED = {"shared": b"from the host"}
READY = "ready\n"
HISTORY = ["checkpoint", "rewind", "save", "load", "fork"]
METHODS = {
    "python": lambda box: box.python("1"),
    "shell": lambda box: box.shell("true"),
    "list_files": lambda box: box.list_files(),
    "read_file": lambda box: box.read_file("shared"),
    "write_file": lambda box: box.write_file("shared", SHARED["shared"]),
    "packages": lambda box: box.packages(),
    "reset": lambda box: box.reset(),
}


def descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


class Machine(RuleBasedStateMachine):
    def __init__(self, backend):
        super().__init__()
        self.backend, self.model = backend, m.Model(dict(SHARED))
        self.folder = tempfile.TemporaryDirectory()
        (shared := Path(self.folder.name, "shared")).write_bytes(SHARED["shared"])
        self.earlier_processes, self.earlier_descriptors = descendants(os.getpid()), descriptors()
        with containers(backend, os.getpid()) as found:
            self.earlier_containers = found
        limits = Limits(timeout=60, memory_mb=m.MEMORY_MB, disk_mb=m.DISK_MB)
        self.options = {"backend": backend, "files": [shared], "limits": limits}
        self.box = Sandbox(**self.options)
        self.marks, self.saved, self.path = [], None, Path(self.folder.name, "work.sandcell")
        self.reported = set()
        self.begin_session()

    def begin_session(self):
        self.model.session = m.Session()
        self.model.lose_processes()
        result = self.box.python(m.PRELUDE)
        assert result.ok, result.observation
        self.check_report(result)

    def start_over(self):
        """After a timeout that came before the snippet's actions were done, nobody can know what happened."""
        self.box.reset()
        emptied = self.box.python("import os\nfor name in os.listdir(): os.remove(name)")
        assert emptied.ok, emptied.observation
        self.box.take_written()
        self.model, self.reported = m.Model({}, count=self.model.count), set()
        self.begin_session()

    def archives(self):
        """These may get a few bytes whenever they are flushed or closed."""
        return {path for path in self.model.files if path.endswith(".gz")}

    def check_report(self, result, maybe=()):
        changed = self.model.changed & set(self.model.files)
        assert changed - set(maybe) <= set(result.files) <= changed | self.archives() | set(maybe)
        self.reported |= set(result.files)
        self.model.changed.clear()

    @rule(actions=m.actions)
    def finish(self, actions):
        self.call(actions, "finish")

    @rule(steps=st.lists(st.tuples(st.sampled_from(m.SUMS), st.integers(1, 9)), min_size=1, max_size=6))
    def compute(self, steps):
        """Snippets on plain values, back to back: a rollback runs these again in place of a fork."""
        numbers = self.model.session.numbers
        for pattern, number in steps:
            exec(code := pattern.format(number), {}, numbers)
            result = self.box.python(f"{code}\nn, k")
            assert (result.status, result.value) == ("ok", repr((numbers["n"], numbers["k"]))), result
            self.check_report(result)

    @rule(actions=m.actions, ending=st.sampled_from(["raise", "exit", "segfault", "memory"]))
    def fail(self, actions, ending):
        self.call(actions, ending)

    @rule(actions=m.actions, ending=st.sampled_from([name for name, each in m.ENDINGS.items() if each.stop]))
    def stop(self, actions, ending):
        self.call(actions, ending)

    @rule(actions=m.actions, ending=st.sampled_from([name for name in m.ENDINGS if name.startswith("disk")]))
    def fill_the_disk(self, actions, ending):
        self.write_file(m.OLD, m.OLD_DATA)
        if not (result := self.call(actions, ending, maybe=[m.OLD])):
            return
        assert "disk limit" in result.observation
        if m.OLD not in self.box.list_files():
            assert ending in ("disk_overwrite", "disk_replace") and m.OLD in result.observation
        elif (left := self.box.read_file(m.OLD)) != m.OLD_DATA:
            assert ending in ("disk_overwrite", "disk_replace") and not left.strip(b"\0")
        self.write_file(m.OLD, m.OLD_DATA)

    def call(self, actions, name, maybe=()):
        model, ending = self.model, m.ENDINGS[name]
        before, earlier_threads = copy.deepcopy(model.session), len(model.threads)
        earlier_files, model.unflushed = dict(model.files), {}
        lines = [
            "print(variables(), n, k)",
            *(action.apply(model) for action in actions),
            f"print(end={READY!r})",
        ]
        heard = []

        def hear(text):
            heard.append(text)
            if ending.stop == "interrupt" and "".join(heard).endswith(READY):
                self.box.interrupt()

        timeout = 0.2 if ending.stop == "timeout" else None
        result = self.box.python("\n".join([*lines, ending.code]), timeout=timeout, on_output=hear)
        if timeout and result.status == "timeout" and not result.stdout.endswith(READY):
            return self.start_over()
        shown = f"{dict(sorted(before.variables.items()))} {before.numbers['n']} {before.numbers['k']}"
        assert (result.stdout, result.stderr) == (f"{shown}\n{READY}", ""), result.observation
        # A deaf snippet can still be stopped just before it turns deaf.
        states = m.EITHER if "KeyboardInterrupt" in (result.error or "") else ending.states
        if ending.stop == "timeout" and len(model.threads) > earlier_threads:
            states = m.ROLLED_BACK
        assert result.status == ending.status and result.state in states, result.observation
        if result.state == "kept":
            self.check_report(result, maybe)
            return result
        model.session = before
        model.lose_processes()
        unsure = [path for path, size in model.unflushed.items() if size]
        for path, size in model.unflushed.items():
            held, whole = m.content(path, self.box.read_file(path)), model.files[path]
            if path == before.handles.get("gzip"):  # it must match the compressor, which is as it was
                assert held == earlier_files[path]
                assert len(whole) - size <= len(held) or "Cut back" in result.observation
                unsure.append(path)
            else:  # only what the killed call had not flushed may be missing
                assert whole.startswith(held) and len(held) >= len(whole) - size, path
            model.files[path] = held
        self.check_report(result, [*maybe, *unsure])
        return result

    @rule()
    def let_threads_write(self):
        if not self.model.threads:
            self.finish([m.StartThread()])
        threads, self.model.threads = self.model.threads, []
        for path in threads:
            self.write_file(f"{path}.go", b"")
            assert eventually(lambda path=path: path in self.box.list_files(), 60)
            self.model.put(path, path.encode())

    @rule(path=m.paths, data=st.binary(max_size=5))
    def write_file(self, path, data):
        self.box.write_file(path, data)
        self.model.files[path] = data

    @rule(path=m.paths)
    def read_in_the_terminal(self, path):
        result = self.box.shell(f"wc -c < {path}")
        expected = ("ok", f"{len(self.model.files[path])}\n") if path in self.model.files else ("error", "")
        assert (result.status, result.stdout, result.state) == (*expected, "kept")
        self.check_report(result)

    @rule()
    def save_what_was_written(self):
        written = self.box.take_written()
        due = self.reported | self.model.changed  # a thread's file, too, is reported once: here or by a call
        assert due & set(self.model.files) <= set(written) <= due | self.archives()
        self.reported, self.model.changed = set(), set()
        with tempfile.TemporaryDirectory() as folder:
            saved = {
                path.name: m.content(path.name, path.read_bytes())
                for path in self.box.save_files(written, folder)
            }
        assert saved == {path: data for path, data in self.model.files.items() if path in written}

    @rule()
    def reset(self):
        self.box.reset()
        self.begin_session()

    def moment(self):
        """Threads write only when told to, so the model's files are the sandbox's."""
        return copy.deepcopy((self.model.session, self.model.files))

    def go_to(self, moment):
        self.model.session, self.model.files = copy.deepcopy(moment)
        self.model.lose_processes()
        self.box.take_written()
        self.model.changed, self.reported = set(), set()

    def move_to(self, box, moment):
        """Of the open files, only a compressor cannot be saved."""
        self.box.close()
        self.box, self.marks = box, []
        self.go_to(moment)
        assert set(box.missing) <= {"open_gzip"}, box.missing
        if self.model.session.handles.pop("gzip", None):
            assert "open_gzip" in box.missing

    @rule()
    def checkpoint(self):
        self.marks.append((self.box.checkpoint(), self.moment()))

    @rule(which=st.integers(0, 9), release=st.booleans())
    def rewind(self, which, release):
        if self.marks:
            mark, moment = self.marks[which % len(self.marks)]
            self.box.rewind(mark)
            self.go_to(moment)
            if release:
                self.marks.pop(which % len(self.marks))[0].release()

    @rule()
    def save(self):
        self.box.save(self.path)
        self.saved = self.moment()

    @rule()
    def load(self):
        if self.saved:
            self.move_to(Sandbox.load(self.path, **self.options), (self.saved[0], SHARED | self.saved[1]))

    @rule()
    def fork(self):
        self.move_to(self.box.fork(), self.moment())

    @rule(name=st.sampled_from(HISTORY), milliseconds=st.sampled_from([0, 1, 3, 10, 60]))
    def lose_the_sandbox_during(self, name, milliseconds):
        """It ends well or raises, and the saved file is whole either way, as the next `load` shows."""
        mark, box, path = self.box.checkpoint(), self.box, self.path
        operations = {
            "checkpoint": box.checkpoint,
            "rewind": lambda: box.rewind(mark),
            "save": self.save,
            "load": lambda: Sandbox.load(path, **self.options).close(),
            "fork": lambda: box.fork().close(),
        }
        (killer := threading.Timer(milliseconds / 1000, self.kill)).start()
        with contextlib.suppress(SandboxError):
            operations[name]()
        killer.join()
        if box.closed:  # the kill met its new start
            self.box = Sandbox(**self.options)
        self.lose_the_sandbox("python")

    def kill(self):
        import docker

        pids = descendants(os.getpid()) - self.earlier_processes
        with containers(self.backend, os.getpid()) as found:
            for container in set(found) - set(self.earlier_containers):
                with contextlib.suppress(docker.errors.APIError):  # it has ended, or not yet started
                    container.kill()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return pids

    @rule(first=st.sampled_from(list(METHODS)))
    def lose_the_sandbox(self, first):
        pids, self.marks = self.kill(), []
        assert eventually(lambda: not pids & set(parents()))
        results = METHODS[first](self.box), self.box.python("1")
        if self.backend == "remote":  # it may come back at a stored state, which test_life.py follows
            assert any(" ended" in getattr(result, "observation", "") for result in results)
            self.box.close()
            self.box = Sandbox(**self.options)
        else:
            assert first == "reset" or "lost" in [getattr(result, "state", None) for result in results]
        self.box.take_written()
        self.model, self.reported = m.Model(dict(SHARED), count=self.model.count), set()
        self.begin_session()

    @invariant()
    def the_files_are_the_models(self):
        """No snippet runs for this, so that one disaster can follow another directly."""
        sizes = self.box.list_files()
        found = {path: self.box.read_file(path) for path in sizes}
        assert sizes == {path: len(data) for path, data in found.items()}
        assert {path: m.content(path, data) for path, data in found.items()} == self.model.files

    def teardown(self):
        pids = descendants(os.getpid()) - self.earlier_processes
        self.box.close()
        self.folder.cleanup()
        assert eventually(
            lambda: not pids & set(parents()) and descendants(os.getpid()) <= self.earlier_processes
        )
        with containers(self.backend, os.getpid()) as found:
            assert set(found) <= set(self.earlier_containers)
        assert eventually(lambda: descriptors() <= self.earlier_descriptors)


@pytest.mark.timeout(0 if SEQUENCES else 300)
def test_drawn_sequences_match_the_model(backend):
    # Shrinking takes hundreds of sandboxes, so only a long run does it.
    phases = [Phase.generate, Phase.shrink] if SEQUENCES else [Phase.generate]
    options = settings(
        max_examples=SEQUENCES or (3 if backend == "docker" else 6),
        stateful_step_count=25,
        phases=phases,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(
        seed(int(os.environ.get("SANDCELL_SEED", 1)))(lambda: Machine(backend)), settings=options
    )


def tour():
    """Every action, ending and rule at least once, whatever is drawn."""
    everything = [m.Assign("a", 1, True), *map(m.Write, m.HANDLES), m.Put("p", True), m.UsePipe(128)]
    sums = "compute", [(pattern, 3) for pattern in m.SUMS]
    yield from [sums, ("call", [], "exit"), sums, ("checkpoint",), sums, ("rewind", 0, True)]
    yield from [sums, ("call", [], "segfault"), ("call", [], "exit"), sums, ("fork",), sums]
    for ending in m.ENDINGS:
        yield "finish", everything
        yield sums
        flushed = [m.Assign("a", 2, True), m.Assign("b", 3), *(m.Write(kind, True) for kind in m.HANDLES)]
        yield "fill_the_disk" if ending.startswith("disk") else "call", flushed, ending
    yield "finish", [*map(m.Close, m.HANDLES), m.Delete("a"), m.Remove("p"), m.StartThread(), m.UsePipe(700)]
    yield from [("let_threads_write",), ("write_file", "q", b"q"), ("finish", [m.UsePipe(700)])]
    yield from [("read_in_the_terminal", "q"), ("save_what_was_written",), ("finish", everything), ("reset",)]
    yield from [
        ("let_threads_write",),
        ("save_what_was_written",),
        ("lose_the_sandbox", "list_files"),
        ("finish", []),
    ]
    yield from [
        ("finish", everything),
        ("checkpoint",),
        ("save",),
        ("call", flushed, "exit"),
        ("checkpoint",),
    ]
    yield from [
        ("finish", [*map(m.Close, m.HANDLES), m.Remove("p")]),
        ("rewind", 0, False),
        ("finish", everything),
    ]
    yield from [("rewind", 1, True), ("fork",), ("finish", everything)]
    yield from (("lose_the_sandbox_during", name, 1) for name in HISTORY[:3])
    yield from [("load",), ("finish", everything)]


def test_a_fixed_tour_matches_the_model(backend):
    machine = Machine(backend)
    try:
        for name, *arguments in tour():
            print(name, *arguments)
            getattr(machine, name)(*arguments)
            machine.the_files_are_the_models()
    finally:
        machine.teardown()
