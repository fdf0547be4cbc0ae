"""The routes that list, inspect, interrupt, reset, store and end sessions."""

import heapq
from datetime import UTC, datetime

from fastapi import APIRouter
from starlette.responses import Response

from ...box import Sandbox
from ...errors import SessionLost
from ..losses import LossReader
from ..manager import Manager
from ..names import NAMED
from ..session import ServerSession
from .client import SESSION, After, Client, Key, Limit, Name
from .models import NO_CONTENT, Reply, Session, SessionPage

router = APIRouter(tags=["sessions"])


@router.get("/v1/sessions")
async def list_sessions(client: Client, after: After = "", limit: Limit = 100) -> SessionPage:
    """Lists the token's named sessions in the order of their names. It wakes none."""
    later = (each for each in client.manager.list(client.owner, NAMED) if each.id > after)
    found = heapq.nsmallest(limit + 1, later, key=lambda each: each.id)
    return SessionPage(
        sessions=[describe(client.manager, each) for each in found[:limit]],
        next=found[limit - 1].id if len(found) > limit else None,
    )


@router.get(SESSION)
async def get_session(client: Client, name: Name) -> Session:
    """Describes a session, without waking it."""
    return describe(client.manager, client.session(name))


@router.delete(SESSION, status_code=204)
async def delete_session(client: Client, name: Name) -> None:
    """Stops any call, and removes the session with its variables, files and idempotency keys."""
    await client.manager.end(client.session(name))


@router.post(f"{SESSION}/interrupt", status_code=204)
async def interrupt(client: Client, name: Name) -> None:
    """Stops the running call, if there is one. The session keeps its variables."""
    client.session(name).interrupt()


@router.post(f"{SESSION}/reset", status_code=204)
async def reset(client: Client, name: Name, key: Key = None) -> Response:
    """Drops the variables and ends every process. Files stay."""

    def work(box: Sandbox) -> Reply:
        box.reset()
        return NO_CONTENT

    return await client.change(client.session(name), key, None, work)


@router.post(f"{SESSION}/flush", status_code=204)
async def flush(client: Client, name: Name) -> Response:
    """Waits until every change so far is in the server's store."""
    losses = client.losses_of(session := client.session(name))

    def work(box: Sandbox) -> Reply:
        box.flush()
        # A sandbox's own flush tells only of what its own process has lost, and not of a killed server's.
        require_no_loss(box, losses)
        return NO_CONTENT

    return await client.change(session, None, None, work)


def require_no_loss(box: Sandbox, losses: LossReader) -> None:
    """Raises SessionLost if the session has lost changes, and no result of this front has said so."""
    pending = box.core.connection.pending
    if notes := (losses.untold if pending.loss == "none" else pending.in_words()):
        raise SessionLost(" ".join(notes))


def describe(manager: Manager, session: ServerSession) -> Session:
    return Session(
        name=session.id,
        state="asleep" if session.is_asleep else "awake",
        is_running=session.is_running_a_call,
        last_used=datetime.fromtimestamp(session.last_used, UTC),
        expires=datetime.fromtimestamp(manager.expiry_of(session), UTC),
    )
