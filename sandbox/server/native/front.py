"""Greets a client, and grants what it asks for as far as the server's ceilings go."""

import asyncio
import contextlib
import dataclasses
import keyword

from starlette.routing import BaseRoute, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from ...backends.remote import protocol
from ...backends.zones import checked_zone
from ...errors import SandboxError
from ...host.remote import fields_of, limits_from, lowest, policy_from
from ...packages import requirements
from ...policy import Policy
from ...wire.frames import FrameError, encode
from ...wire.messages import Message
from ..guard import owner_of, response_to
from ..manager import Manager
from ..records import Shape
from ..refusals import NoSuchSession, Refusal, Stopping
from ..session import Session
from .line import Line
from .relay import take_pending

KIND = "sandbox"
_GREETING_SECONDS = 10
_MOST_GREETING_BYTES = 1 << 20


def routes(manager: Manager) -> list[BaseRoute]:
    async def connect(websocket: WebSocket) -> None:
        await websocket.accept()
        with contextlib.suppress(WebSocketDisconnect, TimeoutError):
            async with asyncio.timeout(_GREETING_SECONDS):
                first = await websocket.receive()
            if first["type"] == "websocket.disconnect":
                return
            try:
                line, answer = await _greet(manager, owner_of(websocket.scope), first.get("bytes") or b"")
            except (SandboxError, TypeError, ValueError) as error:
                answer = protocol.Rejected(reason=str(error), is_gone=isinstance(error, NoSuchSession))
                await websocket.send_bytes(encode(answer))
                return await websocket.close()
            await line.carry(websocket, encode(answer))

    async def refuse(websocket: WebSocket) -> None:
        refusal = Refusal("The server and the client are different releases of Sandcell. Upgrade the older.")
        await websocket.send_denial_response(response_to(refusal))

    return [WebSocketRoute(protocol.PATH, connect), WebSocketRoute(protocol.FOLDER + "/{version}", refuse)]


async def _greet(manager: Manager, owner: str, frame: bytes) -> tuple[Line, Message]:
    if manager.stopping:
        raise Stopping
    if len(frame) > _MOST_GREETING_BYTES:
        raise Refusal(f"The policy and the functions' docstrings exceed {_MOST_GREETING_BYTES >> 20} MB.")
    match request := protocol.decode(frame):
        case protocol.Open():
            return await _open(manager, owner, request)
        case protocol.Resume():
            session = manager.get(owner, KIND, request.session)
            if line := session.attachment or Line.from_record(manager, session):
                try:
                    return line, protocol.Resumed(received=line.resume(request.received))
                except FrameError:  # going on might run a call twice
                    line.end()
            if request.to_end:
                await manager.end(session)
            raise NoSuchSession  # the client's next Open names the session, and gets it if it has a state
    raise Refusal("A client begins with Open or Resume.")


async def _open(manager: Manager, owner: str, request: protocol.Open) -> tuple[Line, Message]:
    supply = manager.supply
    policy: Policy = policy_from(request.policy)
    offered = requirements.checked(supply.packages)
    for package in requirements.checked(request.packages):
        if package not in (*offered, *map(requirements.name_of, offered)):
            added = f"It adds: {', '.join(offered)}." if offered else "It adds none."
            raise Refusal(f"The server was not started with `--with {package}`. {added}")
    if supply.backend == "restricted" and (more := set(request.imports) - set(supply.imports)):
        raise Refusal(f"The server's restricted backend does not allow importing {min(more)[:100]!r}.")
    if not all(name.isidentifier() and not keyword.iskeyword(name) for name in request.functions):
        raise Refusal("A host function needs a name that Python can call.")
    limits = lowest(limits_from(request.limits), manager.limits)
    zone = checked_zone(request.time_zone) if request.time_zone else None
    session, reopened = await _kept(manager, owner, request.session)
    shape = Shape(limits=limits, functions=dict(request.functions), time_zone=zone)
    session = session or await manager.create(owner, KIND, shape)
    async with session.use() as box:
        return Line(manager, session, policy, box.workspace, protocol.Outbox()), protocol.Opened(
            session=session.id,
            backend=box.backend,
            workspace=box.workspace,
            limits=dataclasses.asdict(limits),
            most_seconds=manager.limits.timeout,
            most_bytes=manager.caps.request_bytes,
            policy=fields_of(manager.policy),
            withheld=box.withheld,
            reopened=reopened,
        )


async def _kept(manager: Manager, owner: str, id: str | None) -> tuple[Session | None, protocol.Noted | None]:
    """Gives a session whose line has ended, with what it has lost, unless that is everything."""
    try:
        session = manager.get(owner, KIND, id or "")
    except NoSuchSession:
        return None, None
    if session.attachment:
        session.attachment.end()
    if session.has_a_state:
        async with session.use() as box:
            pending = await asyncio.to_thread(take_pending, box)
        if pending.loss != "all":
            notes = pending.sentences() or ["The session came back at its last stored state."]
            return session, protocol.Noted(notes=notes, is_loss=pending.loss == "some")
    await manager.end(session)
    return None, None
