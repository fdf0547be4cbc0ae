"""fork(count=), and the template and the sealed snapshot that twins start from."""

import contextlib
import errno
import itertools
import json
import mmap
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import CASES, eventually, need

from sandbox import Limits, Sandbox, SandboxError, backends
from sandbox.guest.linux import processes
from sandbox.host import snapshot

SETUP = """import copy, random, numpy as np
from numpy.random import seed, default_rng, Generator, RandomState, PCG64, MT19937, Philox, SFC64
data = np.arange(float(size)); view = data[1::2]; tail = np.ones(4_194_304 + 3, 'u1'); text = b'ab' * 700_000
used = RandomState(); used.rand(5000); used.randn()
unseeded = {
    'Random': random.Random().random, 'default_rng': default_rng().random, 'RandomState': used.randn,
    'spawned': default_rng().spawn(1)[0].random, 'random': random.random, 'numpy': np.random.rand,
    **{kind.__name__: Generator(kind()).random for kind in (MT19937, Philox, SFC64)},
}
seeded = {
    'Random': random.Random(1).random, 'copied': copy.deepcopy(random.Random(2)).random,
    'default_rng': default_rng(1).random, 'RandomState': RandomState(1).rand,
    'long': default_rng(int(str(np.random.SeedSequence().entropy))).random,
    **{kind.__name__: Generator(kind(1).jumped()).random for kind in (PCG64, Philox)},
}
def draw(generators): return {name: float(each()) for name, each in generators.items()}"""
# What the interpreter has mapped from a snapshot, in MB.
MAPPED = """sum(
    int(line.split()[0].split('-')[1], 16) - int(line.split('-')[0], 16)
    for line in open('/proc/self/maps') if 'sandcell-snapshot' in line
) >> 20"""


def run(box, code):
    result = box.python(code, timeout=120)
    assert result.ok, result.observation
    return result.value and eval(result.value)


@contextlib.contextmanager
def forks(box, count, **options):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(twin) for twin in box.fork(count=count, **options)]


@pytest.fixture(scope="module")
def parent():
    need("bubblewrap")
    with Sandbox("bubblewrap") as box:
        run(box, f"size = 5_000_000\n{SETUP}")
        yield box


def snapshots_open():
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return [link for link in links if "sandcell-snapshot" in link]


def test_twins_are_independent_and_only_unseeded_generators_differ(box):
    run(box, f"size = 200_000\n{SETUP}\nopen('note', 'w').write('first')")
    with forks(box, 2) as twins, box.fork() as exact:
        first, second = twins
        assert not first.missing and not first.take_notes()
        run(first, "data[:] = -1; tail[-1] = 9; open('note', 'w').write('second')")
        assert run(first, "float(view[7])") == -1
        for other in box, second, exact:
            found = run(
                other, "float(data.sum()), int(tail.sum()), text == b'ab' * 700_000, open('note').read()"
            )
            assert found == (19999900000, 4_194_307, True, "first")
        ours = run(box, "draw(unseeded), draw(seeded)")
        assert run(exact, "draw(unseeded), draw(seeded)") == ours
        draws = [run(twin, "draw(unseeded)") for twin in twins]
        assert [name for name in ours[0] if len({each[name] for each in (ours[0], *draws)}) < 3] == []
        assert [run(twin, "draw(seeded)") for twin in twins] == [ours[1]] * 2


def test_a_generator_whose_state_was_set_is_left_alone_and_a_text_keeps_its_hash(parent):
    use = "float(given.rand()), hash('a')"
    run(parent, "given = RandomState(); given.set_state(RandomState(3).get_state())")
    with forks(parent, 1) as (twin,):
        assert run(twin, use) == run(parent, use)
    run(parent, "del given")


def test_who_seeded_a_generator_is_known_after_a_fork_and_a_rollback(parent):
    def differing(box):
        with forks(box, 2) as twins:
            first, second = (run(twin, "draw(unseeded)") for twin in twins)
        return {name for name in first if first[name] != second[name]}

    everything = set(run(parent, "list(unseeded)"))
    with forks(parent, 1) as (twin,):
        assert not twin.python("import os; os._exit(1)").ok
        assert differing(twin) == everything
        run(twin, "random.seed(1); seed(1)")
        with twin.fork() as later:
            assert differing(later) == everything - {"random", "numpy"}
        run(twin, "random.seed(); seed(); np.random.set_state(np.random.get_state())")
        assert differing(twin) == everything - {"numpy"}


def test_a_generator_that_cannot_be_saved_does_not_stop_the_others_reseeding(any_backend):
    with Sandbox(any_backend) as box:
        run(box, "import random; lost = random.Random(); lost.items = (n for n in ()); own = random.Random()")
        with forks(box, 1) as (twin,):
            assert list(twin.missing) == ["lost"]
            for draw in "own.random()", "random.random()":
                assert run(twin, draw) != run(box, draw)


def test_a_mapped_array_is_like_any_other_through_rollbacks_marks_and_saves(parent, tmp_path):
    with parent.fork() as twin:
        assert run(twin, MAPPED) >= 38 and not snapshots_open()
        assert run(twin, "data.flags.owndata, data.base, view.base is data") == (True, None, True)
        mark = twin.checkpoint()
        run(twin, "data[2_000_000] = -5")
        assert not twin.python("data[:] = 0; import os; os._exit(1)").ok
        assert run(twin, "float(data.sum())") == 12499997500000 - 2_000_005
        twin.save(tmp_path / "saved")
        run(
            twin,
            "del view; data.resize(9_000_000, refcheck=False); data[-1] = 1; tail.resize(5000, refcheck=False)",
        )
        assert run(twin, "float(data.sum()), int(tail.sum())") == (12499997500000 - 2_000_004, 5000)
        run(twin, "del data, tail")
        assert run(twin, f"{MAPPED}, float(np.zeros(5_000_000).sum())") == (0, 0)
        twin.rewind(mark)
        assert run(twin, "float(data.sum())") == 12499997500000
    with Sandbox.load(tmp_path / "saved", "bubblewrap") as loaded:
        assert run(loaded, MAPPED) >= 38 and run(loaded, "float(data[2_000_000])") == -5


def test_arrays_are_mapped_beside_large_plain_objects_too():
    with Sandbox(need("bubblewrap")) as box:
        run(box, "import numpy as np; text = 'x' * 9_000_000")
        run(box, "arrays = [np.full(1 << 18, n) for n in range(20)]")
        with box.fork() as twin:
            assert run(twin, MAPPED) >= 28  # of 40. The heap's holes take the first few
            assert run(twin, "[int(each.sum()) >> 18 for each in arrays]") == list(range(20))


def test_a_woken_session_maps_its_buffers_and_starts_with_its_libraries(parent, tmp_path):
    parent.fork(name="a", store=tmp_path).close()
    with Sandbox("bubblewrap", name="a", store=tmp_path) as woken:
        assert run(woken, MAPPED) >= 38 and run(woken, "float(view[-1])") == 4_999_999
        assert woken.call_isolated(has_imported, "numpy") and woken.restarts == 0


def has_imported(name):
    import sys

    return name in sys.modules


def test_a_template_imports_only_our_own_list_and_nothing_whose_import_the_session_changed(parent, tmp_path):
    with parent.fork() as twin:
        assert twin.call_isolated(has_imported, "numpy")
        twin.save(tmp_path / "saved")
        run(twin, "import os; os.environ['OPENBLAS_NUM_THREADS'] = '1' + os.environ['OPENBLAS_NUM_THREADS']")
        with twin.fork() as later:
            assert not later.call_isolated(has_imported, "numpy")
    with zipfile.ZipFile(tmp_path / "saved") as source, zipfile.ZipFile(tmp_path / "edited", "w") as edited:
        index = json.loads(source.read("index.json"))
        index["libraries"].append("colorsys")
        for name in source.namelist():
            edited.writestr(name, json.dumps(index) if name == "index.json" else source.read(name))
    with Sandbox.load(tmp_path / "edited", "bubblewrap") as loaded:
        assert loaded.call_isolated(has_imported, "numpy") and not loaded.call_isolated(
            has_imported, "colorsys"
        )


@pytest.mark.parametrize("local", ["bubblewrap", "restricted"])
def test_each_twin_pays_for_all_that_it_has_mapped_and_none_of_it_is_disk(local):
    need(local)
    with Sandbox(local, limits=Limits(memory_mb=200, disk_mb=5)) as box:
        run(box, "import numpy as np; data = np.ones(110 << 20, 'u1')")
        with forks(box, 2) as (unread, read):
            assert run(read, "int(data.sum())") == 110 << 20
            for twin in unread, read:
                assert "memory" in twin.python("more = np.ones(100 << 20, 'u1')").observation.lower()
                assert run(twin, "'more' in globals(), int(data[-1])") == (False, 1)
            run(unread, "del data")
            run(unread, "more = np.ones(100 << 20, 'u1')")


def test_nobody_can_change_a_sealed_snapshot():
    with snapshot.Snapshot({}) as sealed:
        name = sealed.add(b"x" * 9000)
        fd = sealed.sealed()
        for change in (
            lambda: os.pwrite(fd, b"y", 100),
            lambda: os.ftruncate(fd, 0),
            lambda: os.ftruncate(fd, 1 << 20),
            lambda: mmap.mmap(fd, 4096, mmap.MAP_SHARED),
        ):
            with pytest.raises(PermissionError):
                change()
        assert sealed.sealed() == fd and sealed.get(name) == b"x" * 9000


def test_a_load_goes_through_the_channel_if_there_is_no_room_for_a_snapshot(parent, tmp_path, monkeypatch):
    def refuse(self, data):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    parent.save(tmp_path / "saved")
    monkeypatch.setattr(snapshot.Snapshot, "add", refuse)
    with Sandbox.load(tmp_path / "saved", "bubblewrap") as loaded:
        assert run(loaded, f"{MAPPED}, float(view[-1])") == (0, 4_999_999)
    with pytest.raises(SandboxError, match="could not be copied: Cannot allocate memory"):
        parent.fork(count=2)


def test_a_failure_half_way_leaves_nothing(parent):
    jails, numbers = [], itertools.count()

    def launch(name, spec):
        if next(numbers) == 2:
            raise SandboxError("no more room")
        jails.append((launched := backends.launch(name, spec))[0])
        return launched

    with pytest.raises(SandboxError, match="no more room"):
        parent.fork(count=4, launcher=launch)
    assert len(jails) >= 2 and all(jail.channel.fileno() < 0 for jail in jails) and not snapshots_open()
    assert run(parent, "float(data[3])") == 3


@pytest.mark.parametrize(
    "options", [{"count": 0}, {"count": True}, {"count": "2"}, {"count": 2, "name": "a"}]
)
def test_a_wrong_count_is_refused(parent, options):
    with pytest.raises(ValueError, match=r"count must be|one name"):
        parent.fork(**options)


def test_a_subtemplate_that_has_died_is_replaced(parent):
    with parent.fork() as twin:
        subtemplate = processes.living_parent(twin.core.connection.channel._jail.pid)
        assert subtemplate != processes.living_parent(parent.core.connection.channel._jail.pid)
        processes.kill([subtemplate])
        assert eventually(lambda: not processes.living_parent(subtemplate))
        with twin.fork() as later:
            assert run(later, "float(data[3])") == 3 and later.call_isolated(has_imported, "numpy")


def test_with_no_namespaces_twins_work_and_all_goes_with_a_killed_host():
    need("restricted")
    program = """import machines, pytest, sandbox
machines.forbid_namespaces(pytest.MonkeyPatch())
box = sandbox.Sandbox('restricted'); box.python('import numpy; data = numpy.ones(5_000_000)')
twins = box.fork(count=2); print(twins[1].python('int(data.sum())').value, twins[1].workspace, flush=True); input()"""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], cwd=CASES.parent, text=True, **pipes) as host:
        total, workspace = host.stdout.readline().split()
        assert total == "5000000" and os.path.isdir(workspace)
        host.kill()
    assert eventually(lambda: not Path(workspace).parent.parent.exists())
