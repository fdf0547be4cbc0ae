"""The routes with which an operator sees, interrupts and ends sessions, named or not."""

import asyncio
import heapq
import time
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query
from starlette.responses import Response

from ...backends.remote.overview import PATH, CallOverview, OverviewPage, SessionOverview
from ..names import MCP
from ..refusals import NoSuchSession
from ..session import ServerSession, SessionPhase
from ..workers import in_thread
from .client import After, Client, HttpClient, Limit
from .models import NAME_PATTERN, Reply

Id = Annotated[str, Path(pattern=NAME_PATTERN, description="The session's name or id, as it is listed.")]
Owner = Annotated[
    str, Query(max_length=64, description="The name of the session's token, if that is not the caller's.")
]

router = APIRouter(prefix=PATH, tags=["operators"])


@router.get("", response_model=OverviewPage)
async def list_all_sessions(client: Client, after: After = "", limit: Limit = 100) -> Response:
    """Lists the token's sessions of every front, or every token's for an administrator. It wakes none."""
    manager = client.manager
    is_admin = manager.tokens.is_admin(client.owner)
    if is_admin:
        await in_thread(manager.factory.record_act, "list", "", client.owner)
    sessions = manager.all_sessions(None if is_admin else client.owner)
    later = (each for each in sessions if _cursor(each) > after and not _is_empty(each))
    found = heapq.nsmallest(limit + 1, later, key=_cursor)
    page = OverviewPage(
        sessions=await asyncio.gather(*map(_describe, found[:limit])),
        next=_cursor(found[limit - 1]) if len(found) > limit else None,
    )
    return Reply.of(page).response()


@router.post("/{id}/interrupt", status_code=204)
async def interrupt_any_session(client: Client, id: Id, owner: Owner = "") -> None:
    """Stops the running call, if there is one. Another token's session needs an administrator."""
    (await _find(client, "interrupt", owner or client.owner, id)).interrupt()


@router.delete("/{id}", status_code=204)
async def end_any_session(client: Client, id: Id, owner: Owner = "") -> None:
    """Removes the session with its variables and files. Another token's session needs an administrator."""
    await client.manager.end(await _find(client, "end", owner or client.owner, id))


async def _find(client: HttpClient, act: str, owner: str, id: str) -> ServerSession:
    """Returns the session once the act is in the audit log. Raises NoSuchSession or AuditFailed."""
    manager = client.manager
    may_see = owner == client.owner or manager.tokens.is_admin(client.owner)
    session = next((each for each in manager.all_sessions(owner) if each.id == id), None) if may_see else None
    if may_see and not session:
        raise NoSuchSession
    await in_thread(manager.factory.record_act, act, f"{owner}/{id}", client.owner, id, is_allowed=may_see)
    if not session:
        raise NoSuchSession
    return session


def _cursor(session: ServerSession) -> str:
    return f"{session.owner} {session.id} {session.kind}"


def _is_empty(session: ServerSession) -> bool:
    """Whether it is only an MCP client's handshake, as each client of a named session leaves one."""
    return session.kind == MCP and session.phase is SessionPhase.NEW


def _state_of(session: ServerSession) -> Literal["running", "waiting", "idle", "asleep"]:
    if call := session.gate.current:
        return "waiting" if call.is_waiting else "running"
    return "asleep" if session.is_asleep else "idle"


async def _describe(session: ServerSession) -> SessionOverview:
    reading = await session.measure()
    call = session.gate.current
    now = time.time()
    return SessionOverview(
        owner=session.owner,
        id=session.id,
        kind=session.kind,
        state=_state_of(session),
        created=datetime.fromtimestamp(session.created, UTC),
        last_used=datetime.fromtimestamp(session.last_used, UTC),
        age_seconds=round(now - session.created, 3),
        cpu_seconds=round(session.meter.cpu_seconds, 3),
        memory_mb=None if reading.memory_bytes is None else round(reading.memory_bytes / 2**20, 1),
        call=call and CallOverview(tool=call.tool, input=call.text, seconds=round(now - call.since, 3)),
        jobs=list(reading.jobs),
    )
