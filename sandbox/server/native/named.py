"""Opens a named session for one of Sandcell's own clients, and finds the link that a client had to one."""

import contextlib
import dataclasses
import json
import os

from ...backends.remote import protocol
from ...box import Sandbox
from ...errors import SandboxBusy, SessionNotFound
from ...host.pending import PendingNotes
from ..manager import Manager
from ..names import NAMED
from ..records import ClientSettings
from ..refusals import NoSuchSession
from ..session import ServerSession, SessionPhase
from ..workers import in_thread
from .shared_link import LinkId, SharedLink, links_of

_MOST_ABSENT = 64  # links to one session whose clients may yet come back
_REPLACED = "The session was deleted, and this is a new one of the same name."
_LINK_ENDED = "The link to the server was made anew. A call that was under way may have run."


def find_link(manager: Manager, owner: str, link_id: LinkId) -> SharedLink | None:
    with contextlib.suppress(NoSuchSession):
        link = manager.get(owner, NAMED, link_id.name).shared_attachments.get(str(link_id))
        return link if isinstance(link, SharedLink) else None
    return None


async def delete(manager: Manager, owner: str, name: str) -> None:
    with contextlib.suppress(NoSuchSession):
        await manager.end(manager.get(owner, NAMED, name))


async def open_session(
    manager: Manager, owner: str, name: str, settings: ClientSettings, earlier: LinkId | None, create: bool
) -> tuple[ServerSession, protocol.NamedFacts, protocol.Noted | None]:
    """Opens the session, or with `create` makes it. Also returns what the client's next result must say.

    `earlier` is the link that this client had, if it is opening the session again.

    Raises:
        SessionNotFound: there is none, and none is to be made.
        SandboxError: the request is refused, or the session cannot have these settings now.
    """
    if earlier and (link := find_link(manager, owner, earlier)):
        link.end()
    is_new = not any(s.id == name and s.phase is not SessionPhase.NEW for s in manager.list(owner, NAMED))
    if is_new and not create:
        raise SessionNotFound(f"It has no session named {name[:100]!r}.")
    session = await manager.named(owner, name, settings)
    await _apply(manager, session, settings)
    for link in [each for each in links_of(session) if not each.is_connected][:-_MOST_ABSENT]:
        link.end()
    async with session.use() as box:
        if "id" not in session.record:
            session.record["id"] = os.urandom(16).hex()
            await session.store_record()
        pending = await in_thread(_take_pending, box)
    if pending.loss == "all":
        session.record.pop("shared", None)
    facts = protocol.NamedFacts(
        id=session.record["id"], is_new=is_new, shared=dict(session.record.get("shared", {}))
    )
    if not earlier:
        return session, facts, _noted(pending) if pending else None
    if is_new or pending.loss == "all":
        return session, facts, None  # the client shares its files again, and says that all else is gone
    if earlier.session_id != facts.id:
        pending.add(PendingNotes("some", [_REPLACED]))
    elif (loss := session.last_loss) and loss.id != earlier.loss_id:
        pending.add(PendingNotes("some", loss.notes))
    return session, facts, _noted(pending or PendingNotes(notes=[_LINK_ENDED]))


async def _apply(manager: Manager, session: ServerSession, wanted: ClientSettings) -> None:
    """Gives the session the settings of the client that opens it, as a session on one machine gets them."""
    present = session.settings or ClientSettings(limits=manager.limits, hosts=manager.factory.hosts)
    differs = {
        # Each call brings its own timeout.
        "limits": dataclasses.replace(present.limits, timeout=wanted.limits.timeout) != wanted.limits,
        "functions": not wanted.functions.keys() <= present.functions.keys(),
        "network": set(wanted.hosts) != set(present.hosts),
        "project": json.dumps(wanted.python_environment) != json.dumps(present.python_environment),
    }
    if not (options := [f"{name}=" for name, is_different in differs.items() if is_different]):
        return
    if any(link.is_connected for link in links_of(session)):
        raise SandboxBusy(
            f"The session {session.id!r} is open elsewhere with other {' and '.join(options)}. "
            "Give the same, or close it there first."
        )
    for link in links_of(session):  # they were granted what no longer holds
        link.end()
    await session.change_settings(wanted)


def _take_pending(box: Sandbox) -> PendingNotes:
    """Gives what the session has lost, unless a call is running, whose result will tell of that."""
    guest = box.core.connection
    with guest.look():
        return PendingNotes() if guest.running else guest.take_pending()


def _noted(pending: PendingNotes) -> protocol.Noted:
    return protocol.Noted(notes=pending.in_words(), is_loss=pending.loss != "none")
