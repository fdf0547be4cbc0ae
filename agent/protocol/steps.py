"""Runs a generator of model requests, so that one piece of logic serves the sync and the async graph."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar, cast

from langchain.agents.middleware import ModelRequest

from .responses import Response

Request = ModelRequest[Any]
T = TypeVar("T")
# Yields a request, or a function that blocks. It is sent the outcome, or has the exception thrown in.
Steps = Generator[Request | Callable[[], object], Any, T]


def run(steps: Steps[T], handler: Callable[[Request], Response]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                outcome = handler(step) if isinstance(step, ModelRequest) else step()
            except Exception as error:
                step = steps.throw(error)
            else:
                step = steps.send(outcome)
    except StopIteration as end:
        return cast(T, end.value)


async def arun(steps: Steps[T], handler: Callable[[Request], Awaitable[Response]]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                outcome = await (handler(step) if isinstance(step, ModelRequest) else asyncio.to_thread(step))
            except Exception as error:
                step = steps.throw(error)
            else:
                step = steps.send(outcome)
    except StopIteration as end:
        return cast(T, end.value)
