"""The routes that run a snippet or a command, with the reply as JSON or as server-sent events."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from ... import result
from ...box import Sandbox
from ...limits import input_bytes
from ..refusals import RequestRefused
from ..workers import in_thread
from .client import SESSION, Client, HttpClient, Key, Name
from .errors import NoRoom
from .models import CallOptions, PythonCall, Reply, Result, ShellCall
from .runs import Run
from .streaming import ClosingStream

_EVENTS = "text/event-stream"
_PING_SECONDS = 15
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "model": Result,
        "description": f"With `Accept: {_EVENTS}`, each `output` event holds an OutputEvent as JSON. "
        "The last event is `result`, with a Result, or `error`, with an Error.",
        "content": {_EVENTS: {"schema": {"type": "string"}}},
    }
}

router = APIRouter(prefix=SESSION, tags=["calls"])


@router.post("/python", responses=_RESPONSES)
async def run_python(client: Client, name: Name, call: PythonCall, key: Key = None) -> Response:
    """Runs a snippet. It makes the session if need be."""
    return await _call(client, name, call, key, Sandbox.python, call.code)


@router.post("/shell", responses=_RESPONSES)
async def run_shell(client: Client, name: Name, call: ShellCall, key: Key = None) -> Response:
    """Runs a command, as far as the server's policy allows. It makes the session if need be."""
    return await _call(client, name, call, key, Sandbox.shell, call.command)


async def _call(
    client: HttpClient,
    name: str,
    call: CallOptions,
    key: str | None,
    method: Callable[..., result.Result],
    text: str,
) -> Response:
    wants_events = _EVENTS in client.request.headers.get("accept", "").lower()
    max_seconds = client.manager.limits.timeout
    try:
        stdin = input_bytes(call.stdin)
    except ValueError as error:
        raise RequestRefused(str(error)) from None

    session = await client.open(name)
    losses = client.losses_of(session)

    async def work(box: Sandbox, run: Run) -> Reply:
        if len(stdin) > box.limits.disk_mb << 20:
            raise NoRoom(f"stdin must fit in the session's {box.limits.disk_mb:,} MB (--disk-mb).")
        done = await in_thread(
            method,
            box,
            text,
            stdin=stdin,
            timeout=min(call.timeout or max_seconds, max_seconds),
            cpu_seconds=call.cpu_seconds,
            on_stream=run.show if wants_events else None,
            cancel=run.cancel,
        )
        if not run.cancel.is_set():  # or nobody would read it
            done = losses.tell(done)
        return Reply.of(Result.model_construct(**vars(done)))

    run = client.start(session, key, call, work)
    if not wants_events:
        return await client.reply_of(run)
    async with client.if_it_leaves(run.leave):
        with contextlib.suppress(TimeoutError):  # so that a refusal has a status of its own
            await asyncio.wait_for(run.begun(), _PING_SECONDS)
    if run.reply and not run.has_begun:
        return await client.reply_of(run)
    headers = {"X-Accel-Buffering": "no"}
    return client.marked(ClosingStream(_events_of(run), run.leave, headers, _EVENTS))


async def _events_of(run: Run) -> AsyncIterator[bytes]:
    async for output in run.follow(_PING_SECONDS):
        yield _event(b"output", Reply.of(output)) if output else b": ping\n\n"
    reply = await run.finished()
    yield _event(b"result" if reply.status == 200 else b"error", reply)


def _event(name: bytes, reply: Reply) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name, reply.body)
