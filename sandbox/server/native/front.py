"""Greets a client, and grants what it asks for as far as the server's ceilings go."""

import asyncio
import contextlib
import dataclasses
import keyword

from starlette.routing import BaseRoute, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from ...backends.remote import failures, protocol
from ...backends.zones import checked_zone
from ...errors import SandboxError
from ...host.remote import fields_of, limits_from, lowest, policy_from
from ...packages import requirements
from ...policy import Policy
from ...wire.frames import FrameError, encode
from ...wire.messages import Done, Message
from ..guard import owner_of, response_to
from ..manager import Manager
from ..records import ClientSettings
from ..refusals import NoSuchSession, RequestRefused, ServerStopping
from ..session import ServerSession
from ..workers import in_thread
from . import named
from .forwarder import take_pending
from .link import ClientLink
from .shared_link import LinkId, SharedLink

KIND = "sandbox"
_GREETING_SECONDS = 10
_MAX_GREETING_BYTES = 1 << 20


def routes(manager: Manager) -> list[BaseRoute]:
    async def connect(websocket: WebSocket) -> None:
        await websocket.accept()
        with contextlib.suppress(WebSocketDisconnect, TimeoutError):
            async with asyncio.timeout(_GREETING_SECONDS):
                first = await websocket.receive()
            if first["type"] == "websocket.disconnect":
                return
            try:
                link, answer = await _greet(manager, owner_of(websocket.scope), first.get("bytes") or b"")
            except (SandboxError, TypeError, ValueError) as error:
                link = None
                answer = protocol.Rejected(
                    reason=str(error),
                    is_gone=isinstance(error, NoSuchSession),
                    payload=failures.payload_for(error),
                )
            if not link:
                await websocket.send_bytes(encode(answer))
                return await websocket.close()
            await link.carry(websocket, encode(answer))

    async def refuse(websocket: WebSocket) -> None:
        refusal = RequestRefused(
            "The server and the client are different releases of Sandcell. Upgrade the older."
        )
        await websocket.send_denial_response(response_to(refusal))

    return [WebSocketRoute(protocol.PATH, connect), WebSocketRoute(protocol.FOLDER + "/{version}", refuse)]


async def _greet(manager: Manager, owner: str, frame: bytes) -> tuple[ClientLink | None, Message]:
    if manager.stopping:
        raise ServerStopping
    if len(frame) > _MAX_GREETING_BYTES:
        raise RequestRefused(
            f"The policy and the functions' docstrings exceed {_MAX_GREETING_BYTES >> 20} MB."
        )
    match request := protocol.decode(frame):
        case protocol.Open():
            return await _open(manager, owner, request)
        case protocol.Delete():
            await named.delete(manager, owner, request.name)
            return None, Done()
        case protocol.Resume() if link_id := LinkId.parse(request.session):
            if shared := named.find_link(manager, owner, link_id):
                try:
                    return shared, protocol.Resumed(received=shared.resume(request.received))
                except FrameError:
                    shared.end()
            raise NoSuchSession
        case protocol.Resume():
            session = manager.get(owner, KIND, request.session)
            attached = session.attachment
            link = attached if isinstance(attached, ClientLink) else ClientLink.from_record(manager, session)
            if link:
                try:
                    return link, protocol.Resumed(received=link.resume(request.received))
                except FrameError:  # going on might run a call twice
                    link.end()
            if request.to_end:
                await manager.end(session)
            raise NoSuchSession  # the client's next Open names the session, and gets it if it has a state
    raise RequestRefused("A client begins with Open, Resume or Delete.")


async def _open(manager: Manager, owner: str, request: protocol.Open) -> tuple[ClientLink, Message]:
    factory = manager.factory
    policy: Policy = policy_from(request.policy)
    packages = requirements.checked(request.packages)
    if environment := request.python_environment:
        factory.require_projects()
        environment.requirements = [*environment.requirements, *packages]
    else:
        _require_offered(packages, requirements.checked(factory.packages))
    if factory.backend == "restricted" and (more := set(request.imports) - set(factory.imports)):
        raise RequestRefused(f"The server's restricted backend does not allow importing {min(more)[:100]!r}.")
    if not all(name.isidentifier() and not keyword.iskeyword(name) for name in request.functions):
        raise RequestRefused("A host function needs a name that Python can call.")
    factory.check_hosts(request.hosts)
    limits = lowest(limits_from(request.limits), manager.limits)
    zone = checked_zone(request.time_zone) if request.time_zone else None
    settings = ClientSettings(
        limits=limits, functions=dict(request.functions), time_zone=zone, hosts=list(request.hosts)
    )
    settings.python_environment = vars(environment) if environment else None
    facts = None
    if request.name is None:
        kept, reopened = await _reopen(manager, owner, request.session)
        session = kept or await manager.create(owner, KIND, settings)
    else:
        earlier = LinkId.parse(request.session)
        session, facts, reopened = await named.open_session(
            manager, owner, request.name, settings, earlier, request.create
        )
    async with session.use() as box:
        opened = protocol.Opened(
            session=session.id,
            backend=box.backend,
            workspace=box.workspace,
            limits=dataclasses.asdict(limits),
            max_seconds=manager.limits.timeout,
            max_bytes=manager.quotas.request_bytes,
            policy=fields_of(manager.policy),
            withheld=box.withheld,
            functions={name: function.describe() for name, function in factory.functions.items()},
            network="" if box.core.network.is_shut else box.describe_network(),
            reopened=reopened,
        )
        if not facts:
            return ClientLink(manager, session, policy, box.workspace, protocol.Outbox()), opened
        link = SharedLink(manager, session, policy, box.workspace)
        opened.session = link.id
        opened.named = facts
        return link, opened


def _require_offered(packages: list[str], offered: list[str]) -> None:
    for package in packages:
        if package not in (*offered, *map(requirements.name_of, offered)):
            added = f"It adds: {', '.join(offered)}." if offered else "It adds none."
            raise RequestRefused(f"The server was not started with `--with {package}`. {added}")


async def _reopen(
    manager: Manager, owner: str, id: str | None
) -> tuple[ServerSession | None, protocol.Noted | None]:
    """Gives a session whose link has ended, with what it has lost, unless that is everything."""
    try:
        session = manager.get(owner, KIND, id or "")
    except NoSuchSession:
        return None, None
    if isinstance(session.attachment, ClientLink):
        session.attachment.end()
    if session.has_a_state:
        async with session.use() as box:
            pending = await in_thread(take_pending, box)
        if pending.loss != "all":
            notes = pending.sentences() or ["The session came back at its last stored state."]
            return session, protocol.Noted(notes=notes, is_loss=pending.loss == "some")
    await manager.end(session)
    return None, None
