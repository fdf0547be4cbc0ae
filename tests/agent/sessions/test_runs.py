"""However a run with no thread_id ends, its sandbox closes at once."""

import asyncio
import gc

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelRetryMiddleware, after_model
from langchain_core.runnables import RunnableLambda
from langgraph.errors import GraphRecursionError
from scripted import ScriptedModel, call
from support import eventually

from sandbox import Pool
from sandbox.agent import SandboxMiddleware, create_sandbox_agent

QUESTION = {"messages": [("user", "go")]}
STEP = call("python", code="x = 1")


@pytest.fixture(autouse=True)
def no_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def pool(any_backend):
    """With room for one, so a sandbox is only to be had if the last one has closed."""
    with Pool(1, most=1, backend=any_backend) as pool:
        yield pool


@pytest.fixture(params=["create_sandbox_agent", "create_agent"])
def make(request, pool):
    def make(script, *middleware):
        if request.param == "create_agent":
            return create_agent(ScriptedModel(script), middleware=[SandboxMiddleware(pool=pool), *middleware])
        return create_sandbox_agent(ScriptedModel(script), pool=pool, middleware=middleware)

    yield make
    pool.take(timeout=10).close()


def fail(*arguments):
    raise ZeroDivisionError


def test_a_failed_run_gives_its_sandbox_back_on_every_backend(backend):
    with Pool(1, most=1, backend=backend) as pool:
        with pytest.raises(Exception, match="ZeroDivisionError"):
            create_sandbox_agent(ScriptedModel([STEP, fail]), pool=pool).invoke(QUESTION)
        assert "NameError" in pool.take(timeout=30).python("x").observation


def test_a_failure_in_other_middleware(make):
    with pytest.raises(ZeroDivisionError):
        make([STEP], after_model(fail)).invoke(QUESTION, {"callbacks": []})


def test_the_recursion_limit(make):
    with pytest.raises(GraphRecursionError):
        make([STEP] * 9).invoke(QUESTION, {"recursion_limit": 6})


def test_an_interrupt_with_no_checkpointer(make):
    assert "__interrupt__" in make([STEP], HumanInTheLoopMiddleware({"python": True})).invoke(QUESTION)


def test_a_closed_stream(make):
    stream = make([STEP, "done"]).stream(QUESTION)
    assert any("tools" in update for update in stream)
    stream.close()


def test_a_failure_inside_another_runnable(make):
    agent = make([STEP], after_model(fail))
    with pytest.raises(ZeroDivisionError):
        RunnableLambda(lambda given: agent.invoke(given)).invoke(QUESTION)


async def test_a_closed_async_stream(make):
    stream = make([STEP, "done"]).astream(QUESTION)
    while "tools" not in await anext(stream):
        pass
    await stream.aclose()


async def test_a_cancelled_step(make):
    started = asyncio.Event()

    async def run():
        slow = call("python", code="import time; print('started', flush=True); time.sleep(25)")
        async for _ in make([slow]).astream(QUESTION, stream_mode="custom"):
            started.set()

    task = asyncio.create_task(run())
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_run_that_is_cancelled_while_it_waits_for_a_sandbox(make, pool):
    with pool.take(), pytest.raises(TimeoutError):
        await asyncio.wait_for(make(["never"]).ainvoke(QUESTION), 0.3)
    assert eventually(lambda: pool.warm)


async def test_runs_that_wait_for_a_sandbox_do_not_starve_the_one_that_has_it(pool):
    from concurrent.futures import ThreadPoolExecutor

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
    agent = create_sandbox_agent(ScriptedModel(["done"] * 4), pool=pool)
    states = await asyncio.wait_for(asyncio.gather(*(agent.ainvoke(QUESTION) for _ in range(4))), 40)
    assert [state["messages"][-1].text for state in states] == ["done"] * 4


def test_a_failure_that_is_retried_does_not_end_the_run(pool):
    model = ScriptedModel([STEP, fail, call("python", code="x"), "done"])
    stack = [ModelRetryMiddleware(initial_delay=0), SandboxMiddleware(pool=pool)]
    assert create_agent(model, middleware=stack).invoke(QUESTION)["messages"][-2].text == "1"
