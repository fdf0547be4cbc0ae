"""The routes that take a session back to a checkpoint, or copy it."""

import secrets
import tempfile

from fastapi import APIRouter
from starlette.responses import Response

from ...box import Sandbox
from ...host import archive
from ...host.channel import Channel
from ...mark import Mark
from ..attachment import SessionAttachment
from ..session import ServerSession, SessionPhase
from ..workers import in_thread
from .client import SESSION, Client, Key, Name
from .errors import NameTaken, NoSuchCheckpoint
from .models import NO_CONTENT, Checkpoint, Fork, Reply, RewindTarget, Session
from .runs import Run
from .sessions import describe, require_no_loss

router = APIRouter(prefix=SESSION, tags=["checkpoints and forks"])


class _Checkpoints(SessionAttachment):
    """A session's checkpoints by their ids. They are changed only in its turn."""

    def __init__(self) -> None:
        self.marks: dict[str, Mark] = {}
        self._holder: Channel | None = None  # leads to the guest that has them

    @classmethod
    def of(cls, session: ServerSession) -> "_Checkpoints":
        found = session.shared_attachments.setdefault("checkpoints", cls())
        assert isinstance(found, cls)
        return found

    @property
    def wants_awake(self) -> bool:
        return bool(self.marks and self._holder and not self._holder.has_ended)

    def make(self, box: Sandbox) -> str:
        mark = box.checkpoint()
        if self._holder is not box.core.connection.channel:
            self._holder = box.core.connection.channel
            self.marks = {}
        self.marks[id := secrets.token_hex(8)] = mark
        return id

    def find(self, box: Sandbox, id: str) -> Mark:
        if id not in self.marks or self._holder is not box.core.connection.channel:
            raise NoSuchCheckpoint(
                "There is no such checkpoint. One lasts until the session sleeps or its sandbox ends."
            )
        return self.marks[id]


@router.post("/checkpoints", status_code=201, response_model=Checkpoint)
async def make_checkpoint(client: Client, name: Name, key: Key = None) -> Response:
    """Marks the variables and the files as they are now. A session holds at most 32 checkpoints."""
    checkpoints = _Checkpoints.of(session := client.session(name))
    return await client.change(
        session, key, None, lambda box: Reply.of(Checkpoint(id=checkpoints.make(box)), 201)
    )


@router.delete("/checkpoints/{id}", status_code=204)
async def release_checkpoint(client: Client, name: Name, id: str) -> Response:
    """Frees a checkpoint's process and its copies of files."""
    checkpoints = _Checkpoints.of(session := client.session(name))

    def work(box: Sandbox) -> Reply:
        checkpoints.find(box, id).release()
        del checkpoints.marks[id]
        return NO_CONTENT

    return await client.change(session, None, None, work)


@router.post("/rewind", status_code=204)
async def rewind(client: Client, name: Name, body: RewindTarget, key: Key = None) -> Response:
    """Goes back, or forward, to a checkpoint, which can be used again. Threads, processes and jobs end."""
    checkpoints = _Checkpoints.of(session := client.session(name))

    def work(box: Sandbox) -> Reply:
        box.rewind(checkpoints.find(box, body.checkpoint))
        return NO_CONTENT

    return await client.change(session, key, body, work)


@router.post("/fork", status_code=201, response_model=Session)
async def fork(client: Client, name: Name, body: Fork, key: Key = None) -> Response:
    """Makes an independent session from this one's state. Its first result names what could not be copied."""
    manager = client.manager
    losses = client.losses_of(session := client.session(name))

    def copy(box: Sandbox, twin: Sandbox) -> None:
        with tempfile.TemporaryFile(dir=client.spool.folder) as file:
            archive.write(file, box.save_to)
            with archive.opened(file) as (state, blocks):
                twin.restore(state, blocks)
        twin.flush()

    async def work(box: Sandbox, run: Run) -> Reply:
        require_no_loss(box, losses)
        async with client.spool.forking:
            twin = await manager.named(client.owner, body.name, start=False)
            if twin.phase is not SessionPhase.NEW or twin.is_busy or twin.turn.locked():
                raise NameTaken(f"There is a session named {body.name!r} already. Delete it first.")
            twin.settings = session.settings
            async with twin.turn:
                try:
                    async with twin.use() as twins_box:
                        await in_thread(copy, box, twins_box)
                except BaseException:
                    await manager.end(twin)
                    raise
        return Reply.of(describe(manager, twin), 201)

    return await client.reply_of(client.start(session, key, body, work, is_atomic=True))
