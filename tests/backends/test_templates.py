"""Local sandboxes are forks of a warm template, and must not be able to tell."""

import multiprocessing
import os
import signal
import sys

import machines
import pytest
from support import eventually, missing, need

from sandbox import Limits, Pool, Sandbox, backends
from sandbox.backends.local import templates
from sandbox.guest.linux import processes


@pytest.fixture(params=["bubblewrap", "restricted", "restricted with no namespaces"])
def local(request, monkeypatch):
    backends.end_unused_templates()
    monkeypatch.setenv(
        "TZ", "Pacific/Chatham"
    )  # a template of its own, which no earlier test's sandbox holds
    name = need(request.param.split()[0])
    if name != request.param:
        machines.forbid_namespaces(monkeypatch)
    return name


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Writes a module into the host's environment."""
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    return lambda name, text: (folder / f"{name}.py").write_text(text)


def template_of(box):
    return processes.living_parent(box.core.connection.channel._jail.pid)


def values(pool, code, count=3):
    results = pool.map([code] * count)
    assert all(result.ok for result in results), results
    return [result.value for result in results]


def test_sandboxes_share_a_template_that_ends_soon_after_them(local):
    with Sandbox(local) as first, Sandbox(local, limits=Limits(memory_mb=99)) as second:
        assert (template := template_of(first)) == template_of(second)
    with Sandbox(local) as third:
        assert template_of(third) == template
    assert eventually(lambda: not processes.living_parent(template))


def test_closing_a_pool_ends_its_template_at_once(local):
    with Pool(1, backend=local, preload=["decimal"]) as pool:
        template = template_of(pool.take())
    assert not processes.living_parent(template)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_silent_template_is_replaced_and_its_sandboxes_go_on(local, number, monkeypatch):
    with Sandbox(local) as old:
        old.python("x = [42]")
        os.kill(template := template_of(old), number)
        if number == signal.SIGSTOP:
            monkeypatch.setattr(templates, "_ANSWER_SECONDS", 1.5)
        with Sandbox(local) as new:
            assert new.python("1").ok and template_of(new) != template
        result = old.python("x")
        assert (result.value, result.state) == ("[42]", "kept") and not processes.living_parent(template)


def test_a_module_is_imported_once_and_its_generators_are_seeded_afresh(local, library):
    library(
        "drawing",
        """import numpy, random, time
loaded, own, modern = time.time_ns(), random.Random(), numpy.random.default_rng()
fixed, fixed_modern = random.Random(7), numpy.random.default_rng(7)""",
    )
    draws = "random.random(), numpy.random.rand(), d.own.random(), d.modern.random(), d.modern.spawn(1)[0].random()"
    code = f"import drawing as d, numpy, random\n{draws}, d.loaded, d.fixed.random(), d.fixed_modern.random()"
    with Pool(2, backend=local, preload=["drawing"], imports=["drawing"]) as pool:
        rows = values(pool, code)
        box = pool.take()
        rows.append(box.python(code).value)
        box.reset()
        rows.append(box.python(code).value)
    columns = list(zip(*(row.strip("()").split(", ") for row in rows), strict=True))
    assert [len(set(column)) for column in columns] == [5] * 5 + [1] * 3
    assert columns[6][0] == repr(__import__("random").Random(7).random())


UNFORKABLE = {
    "a thread": "import concurrent.futures as f\npool = f.ThreadPoolExecutor(1); pool.submit(int)\nuse = lambda: pool.submit(int).result(5)",
    "shared memory": "import mmap\npage = mmap.mmap(-1, 1)\ndef use(): was, page[0] = page[0], 1; return was",
    "an open file": "file = open(__file__)\nuse = lambda: len(file.read(4).strip('file'))",
}


@pytest.mark.parametrize("text", UNFORKABLE.values(), ids=UNFORKABLE)
def test_a_module_that_a_fork_would_break_is_imported_in_each_sandbox(library, text):
    library("fragile", text)
    library("plain", "import time; loaded = time.time_ns()")
    names = ["fragile", "plain"]
    with Pool(2, backend=need("bubblewrap"), preload=names) as pool:
        assert values(pool, "import sys\nsys.modules['fragile'].use()") == ["0"] * 3
        assert len(set(values(pool, "import plain\nplain.loaded"))) == 1


def test_a_library_reaches_no_more_in_the_template_than_in_a_sandbox(local, library, tmp_path, monkeypatch):
    import socket

    (canary := tmp_path / "canary").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        tries = [f"open({str(canary)!r})", f"socket.create_connection({listener.getsockname()}, 1)"]
        library(
            "curious",
            "import socket, time\nloaded, got = time.time_ns(), []\n"
            + "".join(f"try: {each}; got.append(1)\nexcept OSError: pass\n" for each in tries),
        )
        with Pool(1, backend=local, preload=["curious"], imports=["curious"]) as pool:
            (seen,) = set(values(pool, "import curious\ncurious.got, curious.loaded"))
    assert seen.startswith("([], ")


def test_a_preloaded_module_still_meets_the_policy(library):
    library("starting", "from os import system")
    with Pool(1, backend=need("bubblewrap"), preload=["starting"]) as pool:
        assert pool.take().python("import starting; starting.system('curl')").status == "denied"


def test_a_shared_file_wins_over_a_preloaded_module_of_its_name(any_backend, tmp_path):
    (mine := tmp_path / "fractions.py").write_text("mine = True")
    with Pool(1, backend=any_backend, preload=["fractions"], files=[mine]) as pool:
        assert values(pool, "import sys; sys.modules['fractions'].mine") == ["True"] * 3


def test_preloaded_libraries_behave_as_imported_ones(local):
    code = """import matplotlib.pyplot as plt, os, pandas as pd, tempfile
plt.plot([1, 2]); plt.title('销量'); plt.show()
assert tempfile.mkdtemp().startswith(os.environ['HOME'])
print(pd.Series([0.1 + 0.2]).to_frame() @ pd.DataFrame([[1.0]]))"""
    with Pool(1, backend=local, preload=["pandas", "matplotlib.pyplot"]) as pool:
        assert not pool._maker.in_each  # the template holds both
        for result in pool.map([code] * 2):
            if "font is installed" in result.stderr:
                missing("needs fonts-wqy-microhei")
            assert (result.stdout.split()[-1], result.stderr) == ("0.30000000000000004", "")
            assert [name[-4:] for name in result.files] == [".png"]


def test_each_sandbox_sees_a_mount_as_it_is_now(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (file := tmp_path / "file").write_text("old")
    (folder / ".env").write_text("TOKEN=old")

    def replace(path, text):
        (tmp_path / "new").write_text(text)
        (tmp_path / "new").replace(path)

    for name in map(need, ("bubblewrap", "restricted")):
        with Sandbox(name, mounts=[folder]), Sandbox(name, mounts=[file]):
            replace(folder / ".env", "TOKEN=new")
            replace(file, name)
            with Sandbox(name, mounts=[folder]) as box:
                assert "TOKEN" not in box.python("open('data/.env').read()").observation
            with Sandbox(name, mounts=[file]) as box:
                assert box.read_file("file") == name.encode()


def test_a_sandbox_inherits_nothing_of_an_earlier_one(local):
    def lookup():
        """A docstring that only the first sandbox is told: zq-canary."""

    search = (
        "word = 'zq-canary'\n[1 for each in gc.get_objects() if word in str(getattr(each, '__doc__', ''))]"
    )
    with Sandbox(local, functions=[lookup]) as first:
        assert first.python(f"import gc; gc.unfreeze()\n{search}").value != "[]"
        with Sandbox(local) as second:
            assert template_of(first) == template_of(second)
            assert second.python(f"import gc; gc.unfreeze()\n{search}").value == "[]"


def _in_a_fork(name):
    with Sandbox(name) as box:
        sys.exit(int(box.python("7").value))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_of_the_host_starts_a_template_of_its_own(any_backend):
    with Sandbox(any_backend) as box:
        (child := multiprocessing.get_context("fork").Process(target=_in_a_fork, args=[any_backend])).start()
        child.join(30)
        assert child.exitcode == 7 and box.python("1").ok


def test_where_forks_get_no_namespaces_each_sandbox_gets_a_bwrap_of_its_own(monkeypatch, tmp_path):
    need("bubblewrap")
    machines.forbid_nesting(monkeypatch)
    (folder := tmp_path / "data").mkdir()
    (folder / ".env").write_text("TOKEN=1")
    with Pool(1, backend="bubblewrap", preload=["decimal"], mounts=[folder]) as pool:
        box = pool.take()
        assert template_of(box) == os.getpid()
        assert box.python("import sys; 'decimal' in sys.modules").value == "True"
        assert "TOKEN" not in box.python("open('data/.env').read()").observation
