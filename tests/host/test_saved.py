"""save, load and fork."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import pytest
from sessions_sample import CHECKS, MISSING, SECOND_CHECKS, SETUP, Memory, restore
from support import CASES, eventually, kill_supervisor, need

from sandbox import Limits, Policy, Sandbox, SandboxError
from sandbox.host import saved
from sandbox.host.saver import Saver


def run(box, code):
    result = box.python(code, timeout=120)
    assert result.ok, result.observation
    return result.value


def assert_whole(box):
    assert set(box.missing) == MISSING, box.missing
    assert all("without these variables: numbers" in note for note in box.take_notes())
    assert {code: box.python(code).observation for code in CHECKS} == CHECKS
    assert "cannot pickle 'generator'" in box.python("holder").error


@pytest.fixture
def path(tmp_path):
    return tmp_path / "work.sandcell"


def test_a_session_comes_back_on_its_own_backend_and_on_another(box, path, any_backend):
    run(box, SETUP)
    box.shell("cd lib")
    assert set(box.save(path)) == MISSING and path.stat().st_mode & 0o777 == 0o600
    for backend in {box.backend, any_backend}:
        with Sandbox.load(path, backend=backend) as later:
            assert later.shell("ls").stdout == "empty\nmine.py\n"
            assert "return n * rate * by" in later.python("scaled(None)").error
            with later.fork() as twin:
                assert_whole(twin)
    assert run(box, "next(numbers), draw()") == "(0, 0.13436424411240122)"


def test_the_first_format_still_opens(backend):
    """The file was saved under Python 3.11, and must never be made anew."""
    with Sandbox.load(CASES / "version-1.sandcell", backend=backend) as box:
        assert_whole(box)


def test_the_second_format_still_opens(backend):
    """The file was saved in the image, under Python 3.13, from SETUP and SECOND_SETUP, and must never be made anew."""
    with Sandbox.load(CASES / "version-2.sandcell", backend=backend) as box:
        moved = ["the folder /tmp (paths in it now start with" in note for note in box.take_notes()]
        assert any(moved) == (box.workspace != "/workspace")
        assert_whole(box)
        assert {code: run(box, code) for code in SECOND_CHECKS} == SECOND_CHECKS


def test_the_third_format_still_opens(any_backend):
    """The file was saved in the image, under Python 3.13, and must never be made anew."""
    with Sandbox.load(CASES / "version-3.sandcell", backend=any_backend) as box:
        assert not box.missing and run(box, "grid.tolist()") == "[[0, 1, 2], [3, 4, 5]]"
        with box.fork(count=1)[0] as twin:
            assert run(twin, "seeded.random()") == run(box, "seeded.random()") == "0.13436424411240122"
            assert all(run(twin, draw) != run(box, draw) for draw in ("unseeded.random()", "rng.random()"))


def test_frames_arrays_their_views_and_their_generators_come_back(box):
    setup = """import numpy as np, pandas as pd
df = pd.DataFrame({'n': np.arange(700_000), 'city': pd.Categorical(['北京', 'b'] * 350_000)}); same = df
grid = np.zeros((300, 300)); row = grid[1, ::2]; small = np.arange(3); np.random.seed(1); rng = np.random.default_rng(2)"""
    use = "row[1] = 5; small[0] = 1; df.loc[0, 'n'] = 9\nsame.n.sum(), df.city[0], grid[1, 2], small.sum(), np.random.rand(), rng.random()"
    run(box, setup)
    with box.fork() as twin:
        assert not twin.missing and run(twin, use) == run(box, use)


def test_an_exception_with_arguments_of_its_own_and_a_figure_come_back_as_they_were(any_box):
    setup = """import matplotlib.pyplot as plt
class Odd(Exception):
    def __init__(self, text, code): super().__init__(text); self.code = code
odd, axes = Odd('no', 7), plt.subplots()[1]"""
    run(any_box, setup)
    with any_box.fork() as twin:
        assert twin.python("odd, odd.code, plt.gca() is axes").observation == "(Odd('no'), 7, True)"


def test_a_fork_is_independent_and_has_the_same_options_but_for_those_given(backend):
    def double(n: int):
        return 2 * n

    with Sandbox(backend, functions=iter([double]), policy=Policy(allow=["ls"])) as box:
        run(box, "x = [1]; alias = double; open('f', 'w').write('a')")
        with box.fork(limits=Limits(output_chars=500)) as twin:
            run(twin, "x.append(alias(1)); open('f', 'w').write('b')")
            assert (run(box, "x"), box.read_file("f")) == ("[1]", b"a")
            box.close()
            assert (run(twin, "x"), twin.shell("cat f").status) == ("[1, 2]", "denied")
            assert twin.limits.output_chars == 500


def test_what_needs_a_missing_library_is_named_and_the_rest_comes_back(any_backend, tmp_path, path):
    (tmp_path / "rare.py").write_text("class Thing: pass")
    setup = """import rare
shared = [1]; thing = rare.Thing(); thing.part = shared; nested = {'deep': [[thing]], 'also': shared}
class Mine(rare.Thing): pass
mine = Mine(); after = [shared, 'text']
def make(default=thing): pass"""
    with Sandbox(any_backend, mounts=[tmp_path / "rare.py"]) as box:
        run(box, setup)
        assert box.save(path) == {}
    with Sandbox.load(path, backend=any_backend) as later:
        assert set(later.missing) == {"rare", "thing", "nested", "Mine", "mine", "make"}
        assert run(later, "after[0] is shared, after") == "(True, [[1], 'text'])"
        assert "No module named 'rare'" in later.python("nested").error


def trap(call):
    return f"import os\nclass Trap:\n    def __reduce__(self): return {call}\ntrap, x = Trap(), 1; open('f', 'w').close()"


def test_unpickling_can_call_no_host_function(backend, path):
    def pay(amount: int):
        paid.append(amount)

    paid = []
    with Sandbox(backend, functions=[pay]) as box:
        run(box, trap("pay, (5,)"))
        box.save(path)
    with Sandbox.load(path, backend=backend, functions=[pay], approve=lambda asked: True) as later:
        assert (list(later.missing), run(later, "x"), paid) == (["trap"], "1", [])


def test_a_crash_while_unpickling_costs_only_that_variable(box, path):
    run(box, trap("os._exit, (0,)") + "\nshared = [1]; holder = [shared, Trap()]; after = [shared]")
    box.save(path)
    with Sandbox.load(path, backend=box.backend) as later:
        reason = "RuntimeError: unpickling it crashed the process"
        assert later.missing == {"trap": reason, "holder": reason}
        assert run(later, "x, after[0] is shared, Trap.__name__") == "(1, True, 'Trap')"
        assert later.list_files() == {"f": 0}


def test_a_hang_while_unpickling_costs_only_that_variable(any_backend):
    with Sandbox(any_backend, limits=Limits(timeout=2)) as box:
        run(box, "import time\n" + trap("time.sleep, (60,)"))
        state = box.save_to(blocks := Memory())
        box.reset()
        with box.core.connection.turn():
            missing = Saver(box.core.connection, box.limits, seconds=2).load_variables(state, blocks).missing
        assert missing == {"trap": "TimeoutError: unpickling it made no progress for 0.2 s"}
        assert run(box, "x") == "1"


def test_a_crash_that_no_variable_is_to_blame_for_leaves_the_files(any_box, path):
    run(any_box, trap("setattr, (os, 'umask', os._exit)"))
    any_box.save(path)
    with Sandbox.load(path, backend=any_box.backend) as later:
        result = later.python("x")
        assert "x" in later.missing and "could not be loaded" in result.error and result.state == "kept"
        assert later.list_files() == {"f": 0}


@pytest.mark.parametrize(
    ("setup", "is_told"),
    [
        ("f = open('a', 'w'); db = sqlite3.connect('b'); tempfile.gettempdir(); None", False),
        ("uri = f'file:{os.getcwd()}/b?mode=ro'", True),
        ("data = bytes((4 << 20) - 5) + os.getcwdb()", True),
    ],
)
def test_a_folder_that_has_moved_is_told_if_a_variable_holds_its_path(setup, is_told):
    with Sandbox(need("restricted")) as box, Sandbox(need("bubblewrap")) as later:
        run(box, f"import os, sqlite3, tempfile; {setup}")
        left_out = restore(later, box.save_to(blocks := Memory()), blocks).left_out
        assert box.workspace != later.workspace
        assert [each.partition(" (")[0] for each in left_out] == (
            [f"the folder {box.workspace}"] if is_told else []
        )


def test_a_crash_while_pickling_costs_only_that_variable(any_box, path):
    run(any_box, trap("os._exit(1)"))
    assert any_box.save(path) == {"trap": "RuntimeError: pickling it crashed the process"}
    assert any_box.python("x, type(trap).__name__").observation == "(1, 'Trap')"
    with Sandbox.load(path, backend=any_box.backend) as later:
        assert (run(later, "x"), later.list_files()) == ("1", {"f": 0})


def test_a_sandbox_that_has_died_is_not_saved_over_a_good_file(any_box, path):
    run(any_box, "x = 1")
    any_box.save(path)
    before = path.read_bytes()
    kill_supervisor(any_box)
    for _ in range(2):
        with pytest.raises(SandboxError, match="ended"):
            any_box.save(path)
    assert path.read_bytes() == before


def test_variables_that_were_lost_since_the_last_call_are_not_saved_as_none(any_box, path):
    run(
        any_box,
        "import os, random, threading\nrandom.setstate = None; threading.Timer(0.3, os._exit, [1]).start()",
    )
    time.sleep(1)
    with pytest.raises(SandboxError, match="could not be saved"):
        any_box.save(path)
    assert any_box.python("1").state == "lost" and any_box.save(path) == {}


def test_a_host_killed_while_saving_leaves_the_old_file(any_backend, path):
    program = f"""import sandbox
box = sandbox.Sandbox({any_backend!r})
box.python("import time\\nclass Slow:\\n    def __reduce__(self): time.sleep(20); return int, ()\\nslow = Slow()")
box.save({str(path)!r})"""
    path.write_bytes(b"old")
    with subprocess.Popen([sys.executable, "-c", program]) as host:
        assert eventually(lambda: len(os.listdir(path.parent)) == 2)
        host.send_signal(signal.SIGKILL)
    assert path.read_bytes() == b"old"


def rewritten(path, change):
    with (
        zipfile.ZipFile(CASES / "version-1.sandcell") as source,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as copy,
    ):
        members = {name: source.read(name) for name in source.namelist()}
        index = json.loads(members.pop("index.json"))
        change(index, members, next(entry for entry in index["entries"] if entry["path"] == "销量.bin"))
        for name, data in {**members, "index.json": json.dumps(index)}.items():
            copy.writestr(name, data)


DAMAGE = {
    "newer": (lambda index, blocks, file: index.update(version=saved.VERSION + 1, more=1), "Upgrade Sandcell"),
    "brings_a_policy": (lambda index, blocks, file: index.update(policy={"allow": ["rm"]}), "index cannot be read"),
    "parent": (lambda index, blocks, file: file.update(path="../x"), "does not lie in the workspace"),
    "absolute": (lambda index, blocks, file: file.update(path="/tmp/x"), "does not lie in the workspace"),
    "through_a_link": (lambda index, blocks, file: file.update(path="link/x"), "does not lie in the workspace"),
    "temporary_parent": (lambda index, blocks, file: index.update(temporary=[file | {"path": "../x"}]), "does not lie in"),
    "hard_link_out": (lambda index, blocks, file: file.update(same_as="../x"), "linked to no file like it"),
    "device": (lambda index, blocks, file: file.update(mode=0o020666), "no file, folder or link"),
    "block_name": (lambda index, blocks, file: file["content"].update(blocks=["../x"]), "no hash"),
    "understated": (lambda index, blocks, file: file["content"].update(size=1), "size does not fit"),
    "oversized": (lambda index, blocks, file: file["content"].update(size=1 << 32, blocks=file["content"]["blocks"] * 1024), "disk_mb is 1,024"),
    "no_blocks": (lambda index, blocks, file: blocks.clear(), "block is missing"),
    "changed_pickle": (lambda index, blocks, file: blocks.update({"blocks/" + index["streams"][0]["blocks"][0]: b"x"}), "not what was saved"),
    "expands": (lambda index, blocks, file: blocks.update({"blocks/" + file["content"]["blocks"][0]: bytes(9 << 20)}), "too large"),
}  # fmt: skip


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_file_is_a_clear_error_and_stays_as_it_is(any_backend, path, name):
    change, message = DAMAGE[name]
    rewritten(path, change)
    before = path.read_bytes()
    with pytest.raises(SandboxError, match=message):
        Sandbox.load(path, backend=any_backend)
    assert path.read_bytes() == before


@pytest.mark.parametrize("kept", [0, 10, -10])
def test_a_file_that_is_cut_short_is_a_clear_error(path, kept):
    path.write_bytes((CASES / "version-1.sandcell").read_bytes()[:kept])
    with pytest.raises(SandboxError, match="not a saved session"):
        Sandbox.load(path)


def test_saving_again_adds_only_what_changed_and_any_state_can_be_restored(box):
    store = Memory()
    box.write_file("big", os.urandom(5 << 20))
    run(
        box,
        "n = 1; words = [str(i) for i in range(300_000)]; data = bytearray(9 << 20); open('a', 'w').write('1')",
    )
    first = saved.to_bytes(box.save_to(store))
    size = sum(map(len, store.values()))
    run(box, "n = ['two', 'objects']; open('a', 'w').write('2'); open('b', 'w').close()")
    second = box.save_to(store)
    assert sum(map(len, store.values())) < size * 1.01
    revision = box.revision
    assert box.restore(saved.from_bytes(first), store) == {} and box.revision != revision
    assert (
        run(box, "import os\nn, len(words), open('a').read(), sorted(os.listdir())")
        == "(1, 300000, '1', ['a', 'big'])"
    )
    box.restore(second, store)
    assert run(box, "n, open('a').read()") == "(['two', 'objects'], '2')"
