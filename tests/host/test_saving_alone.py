"""A save has no effect on the live session, and one variable or a failing store costs nothing else."""

import errno

import pytest
from sessions_sample import Memory, restore

from sandbox import Limits, Sandbox
from sandbox.host import saved


def run(box, code):
    result = box.python(code, timeout=120)
    assert result.ok, result.observation
    return result.observation


def test_pickling_changes_nothing_in_the_live_session(box):
    setup = """import random, sqlite3, threading, subprocess
open('f', 'w').write('abc'); file = open('f', 'rb', 0); log = open('log', 'wb', 0); seen = []
class Nosy:
    def __reduce__(self):
        seen.append(file.read(1)); print('noise'); random.random()
        try: log.write(b'noise')
        except OSError: pass
        return int, ()
nosy = Nosy(); random.seed(1)
db = sqlite3.connect(':memory:'); db.execute('create table t(a)'); db.execute('insert into t values (1), (2)')
rows = db.execute('select a from t')
stop = threading.Event(); threads = [threading.Thread(target=stop.wait, daemon=True) for _ in range(2)]
for each in threads: each.start()
child = subprocess.Popen(['sleep', '60'])"""
    run(box, setup)
    state = box.save_to(Memory())
    assert state.left_out == ["the child process sleep", "2 running threads"]
    assert state.missing.keys() == {"threads", "each", "child"}
    probe = "seen, file.read(), log.tell(), random.random(), db.in_transaction, rows.fetchall(), each.is_alive(), child.poll()"
    assert run(box, probe) == "([], b'abc', 0, 0.13436424411240122, True, [(1,), (2,)], True, None)"


class Failing(Memory):
    """Raises at one put or get, counted from now."""

    countdown = -1

    def _count(self):
        self.countdown -= 1
        if self.countdown == 0:
            raise self.error

    def put(self, name, data):
        self._count()
        self[name] = data

    def get(self, name):
        self._count()
        return self[name]


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left"), ValueError("closed"), KeyboardInterrupt()]
)
def test_a_failure_of_the_store_is_raised_as_it_is_and_costs_nothing(any_box, error):
    setup = "import threading; t = threading.Timer(99, int); t.daemon = True; t.start(); open('f', 'w').write('a')"
    run(any_box, f"{setup}\nimport os; data = os.urandom(9 << 20)")
    any_box.save_to(whole := Failing())
    for countdown in range(1, len(whole) + 1):
        blocks = Failing()
        blocks.error, blocks.countdown = error, countdown
        with pytest.raises(type(error)) as caught:
            any_box.save_to(blocks)
        assert caught.value is error and run(any_box, "t.is_alive(), len(data) >> 20") == "(True, 9)"


def test_a_store_that_fails_during_a_load_is_an_error_and_not_missing_variables(any_box):
    run(any_box, "x = 1")
    state = any_box.save_to(blocks := Failing())
    blocks.error, blocks.countdown = ValueError("closed"), 2
    with Sandbox(any_box.backend) as later, pytest.raises(ValueError, match="closed"):
        restore(later, state, blocks)


TRAPS = """import ctypes, signal, time
class Crash:
    def __reduce__(self): ctypes.string_at(0)
class Hang:
    def __reduce__(self): time.sleep(60)
class Greedy:
    def __reduce__(self):
        signal.alarm(0)  # on a busy machine, filling the memory takes longer than the shortened wait below
        held = [b'x' * (20 << 20) for _ in range(30)]; time.sleep(30)
import sys; sys.modules['sandcell_guest.guest.interpreter.state.save.writing'].STALL_SECONDS = 1
before = [1]; crash, hang, greedy = Crash(), Hang(), Greedy(); after = [before]; open('f', 'w').close()"""


def test_a_variable_whose_pickling_crashes_hangs_or_takes_all_memory_is_named(any_backend):
    with Sandbox(any_backend, limits=Limits(memory_mb=128), imports=["ctypes", "signal"]) as box:
        box.save_to(Memory())
        run(box, TRAPS)
        state = box.save_to(blocks := Memory())
        kinds = {name: reason.partition(":")[0] for name, reason in state.missing.items()}
        assert kinds == {"crash": "RuntimeError", "hang": "TimeoutError", "greedy": "MemoryError"}
        assert run(box, "after") == "[[1]]"
        box.restore(state, blocks)
        assert box.python("after[0] is before").value == "True" and box.list_files() == {"f": 0}


LARGE = {
    "variants_of_a_frame": (
        384,
        "import numpy as np, pandas as pd, pyarrow as pa\n"
        "df = pd.DataFrame({'x': np.ones(4_000_000), 's': pd.array(pa.repeat('ab', 4_000_000), 'string[pyarrow]')})\n"
        "variants = [df.rename(columns=str.upper)[n:] for n in range(9)]",
        "len(variants[8]), variants[8].iloc[0].tolist()",
    ),
    "small_dicts": (128, "rows = [{'id': i, 'name': str(i)} for i in range(250_000)]", "len(rows), rows[-1]"),
    "small_instances": (  # they take 35 MB live, and about 63 MB once loaded
        96,
        "class P:\n    def __init__(self, n): self.x = n; self.y = None\npoints = [P(n) for n in range(200_000)]",
        "len(points), vars(points[-1])",
    ),
    "one_number_many_times": (64, "grid = [[0.5] * 1000 for _ in range(2000)]", "sum(grid[-1])"),
    "one_text": (128, "text = 'a' * (70 << 20)", "len(text)"),
}


@pytest.mark.parametrize("name", LARGE)
def test_what_fits_in_memory_is_saved_and_loaded_under_the_same_limit(any_backend, name):
    memory_mb, setup, probe = LARGE[name]
    with Sandbox(any_backend, limits=Limits(memory_mb=memory_mb)) as box:
        run(box, setup)
        state = box.save_to(blocks := Memory())
        expected = run(box, probe)
        assert saved.is_exact(state) and box.restore(state, blocks) == {}
        assert run(box, probe) == expected


def test_a_variable_that_does_not_fit_on_loading_costs_only_itself(any_backend):
    with Sandbox(any_backend, limits=Limits(memory_mb=160)) as box:
        run(box, "import numpy as np; small = np.arange(20_000); untouched = np.zeros(155 << 20, 'u1')")
        state = box.save_to(blocks := Memory())
        assert list(box.restore(state, blocks)) == ["untouched"]
        assert box.python("int(small[-1])").value == "19999"


def test_size_follows_the_state(any_box):
    source = "".join(f"def f{n}(x):\n    return x + {n}\n" for n in range(2500))
    run(
        any_box,
        source + "shared = list(range(300_000))\n" + "".join(f"v{n} = [shared]\n" for n in range(300)),
    )
    state = any_box.save_to(blocks := Memory())
    assert sum(stream.size for stream in state.streams) < 3 << 20
    assert (
        any_box.restore(state, blocks) == {} and run(any_box, "f2499(1), v0[0] is v299[0]") == "(2500, True)"
    )


def test_a_set_whose_order_has_changed_is_named(any_backend):
    """Each launch of Python has another seed for the hashes of texts. Options that differ make a launch."""
    with Sandbox(any_backend) as box, Sandbox(any_backend, limits=Limits(processes=8)) as later:
        run(box, "words = {'k': set('abcdefghijklmnopqrstuvwxyz')}; numbers = {1, 2, 3}")
        state = box.save_to(blocks := Memory())
        left_out = restore(later, state, blocks).left_out
        is_same = run(box, "list(words['k'])") == run(later, "list(words['k'])")
        assert left_out == ([] if is_same else ["the order of the set in words"])
