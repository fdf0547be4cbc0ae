import pytest
from support import eventually

from sandbox import Pool, SandboxError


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
        pool._warm[0]._guest._finalizer()
        assert pool.take().python("1").observation == "1"


def test_a_module_that_cannot_be_preloaded_is_named(any_backend):
    with pytest.raises(SandboxError, match="no_such_module"):
        Pool(preload=["no_such_module"], backend=any_backend)
