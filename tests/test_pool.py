import gc
import threading
import time

import pytest
from support import eventually

from sandbox import Pool, SandboxError, backends


def test_each_taker_gets_a_fresh_preloaded_sandbox_with_its_own_seed(backend):
    seen = set()
    with Pool(2, preload=["random", "numpy.random"], backend=backend) as pool:
        for _ in range(3):
            with pool.take() as box:
                assert box.python("import sys\n'numpy' in sys.modules, 'x' in dir()").value == "(True, False)"
                assert not box.list_files()
                code = "import random, numpy\nx = open('f', 'w')\nprint(random.random(), numpy.random.rand())"
                seen.update(box.python(code).stdout.split())
    assert len(seen) == 6


def test_map_gives_results_in_order_whatever_fails(any_backend):
    snippets = ["import time; time.sleep(0.3); 0", "1 / 0", "import os; os._exit(1)", *map(str, range(3, 10))]
    with Pool(3, backend=any_backend) as pool:
        results = pool.map(snippets)
    assert [result.value or result.status for result in results] == ["0", "error", "crashed", *snippets[3:]]


async def test_the_pool_is_async_too(any_backend):
    with Pool(2, backend=any_backend) as pool:
        assert [result.value for result in await pool.amap(["1", "2"])] == ["1", "2"]
        box = await pool.atake()
        assert (await box.apython("3")).value == "3"
    assert box.closed


def test_no_more_than_most_are_alive(any_backend):
    with Pool(1, most=2, backend=any_backend) as pool:
        first, second = pool.take(), pool.take()
        with pytest.raises(SandboxError, match="most"):
            pool.take(timeout=0.5)
        first.close()
        del second  # dropped without a close
        assert all(box.python("1").ok for box in [pool.take(timeout=30), pool.take(timeout=30)])


def test_a_sandbox_that_died_while_warm_is_not_handed_out(any_backend):
    with Pool(2, backend=any_backend) as pool:
        assert eventually(lambda: pool.warm == 2)
        pool._reserve.warm[0].core.connection._finalizer()
        assert pool.take().python("1").observation == "1"


def test_a_module_that_cannot_be_preloaded_is_named(any_backend):
    with pytest.raises(SandboxError, match="no_such_module"):
        Pool(preload=["no_such_module"], backend=any_backend)


class Launcher:
    """This machine's, with a switch."""

    def __init__(self):
        self.works, self.tries, self.jails = True, 0, []

    def __call__(self, name, spec):
        self.tries += 1
        if not self.works:
            raise SandboxError("out of order")
        jail, config = backends.launch(name, spec)
        self.jails.append(jail)
        return jail, config


def test_a_pool_recovers_from_failed_launches_with_nobody_asking(any_backend, monkeypatch):
    monkeypatch.setattr("sandbox.reserve._QUICK_RETRIES", (0.01,))
    with Pool(1, backend=any_backend, launcher=(launcher := Launcher())) as pool:
        launcher.works = False
        pool.take().close()
        with pytest.raises(SandboxError, match="out of order"):
            pool.take()
        time.sleep(0.7)
        assert launcher.tries < 12  # it rests between tries
        launcher.works = True
        assert eventually(lambda: pool.warm == 1)
        assert [pool.take().python("1").value for _ in range(2)] == ["1", "1"]  # and no old failure is told


def test_a_dropped_pool_ends_its_threads_and_all_but_the_taken_sandboxes(any_backend):
    threads = set(threading.enumerate())
    pool = Pool(3, backend=any_backend)
    taken = pool.take()
    reserve = pool._reserve
    assert eventually(lambda: len(reserve.warm) == 3)
    warm = list(reserve.warm)
    del pool
    gc.collect()
    assert all(box.closed for box in warm)
    assert eventually(lambda: all(t.name != "sandcell-pool" for t in set(threading.enumerate()) - threads))
    with taken:
        assert taken.python("1").value == "1"


def test_close_goes_on_past_a_sandbox_that_cannot_be_closed(any_backend, monkeypatch):
    def refuse():
        raise SandboxError("cannot be saved")

    pool = Pool(1, backend=any_backend)
    boxes = [pool.take() for _ in range(3)]
    assert eventually(lambda: pool.warm == 1)
    boxes += pool._reserve.warm
    with monkeypatch.context() as patch, pytest.raises(SandboxError, match="cannot be saved"):
        patch.setattr(boxes[1], "close", refuse)
        pool.close()
    assert [box.closed for box in boxes] == [True, False, True, True]
    pool.close()
    assert boxes[1].closed


def test_an_iterator_serves_every_sandbox(any_backend, tmp_path):
    (tmp_path / "a.txt").write_text("1")
    with Pool(1, backend=any_backend, files=tmp_path.glob("*.txt"), preload="decimal") as pool:
        assert [pool.take().list_files() for _ in range(2)] == [{"a.txt": 1}] * 2
