"""Carries out the MCP tools' calls on one sandbox."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from mcp import types
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError

from ...approval import Approver
from ...box import Sandbox
from ...descriptions import figures, pictures, withheld
from ...errors import SandboxError
from ...result import Result
from ...text import printable
from ..losses import LossReader
from ..workers import in_thread
from .content import figure_blocks, file_blocks, from_base64, text_block
from .elicitation import Elicitor, ToolReply
from .output import OutputFolder
from .progress import LiveOutput
from .structured import notes_in, report_of

_MAX_FIGURES = 4


class ToolRunner:
    """Runs one sandbox's tool calls in order. `use` lends the sandbox for each call.

    `turn` is the lock to hold for a change, if others use the sandbox too. `losses` then has what the
    session has lost, and they were told of first.
    """

    def __init__(
        self,
        use: Callable[[], contextlib.AbstractAsyncContextManager[Sandbox]],
        output: OutputFolder | None = None,
        turn: asyncio.Lock | None = None,
        losses: LossReader | None = None,
    ) -> None:
        self._losses = losses
        self._use = use
        # Taken in this order, once the sandbox is lent and the session's own lock is free again.
        self._in_order = turn or asyncio.Lock()  # for all that changes the sandbox
        self._writing = asyncio.Lock()  # a read waits for a write that is under way, and for no call
        self._reminder = withheld.Reminder()
        self._elicitor = Elicitor()
        self._output = output

    async def run_call(
        self, context: Context[Any, Any], run: Callable[..., Awaitable[Result]], text: str
    ) -> ToolReply:
        async def work(approve: Approver | None, live: LiveOutput | None) -> types.CallToolResult:
            async with self._sandbox() as box, self._in_order:
                result = await run(box, text, approve=approve, on_stream=live.put if live else None)
                if self._losses:
                    result = self._losses.tell(result)
                reminder = self._reminder.after(box, text, result)
                said = text_block(result.observation + reminder)
                report = report_of(result, [reminder.strip()] if reminder else [])
                more = []
                if result.files or self._output:
                    more = await in_thread(lambda: self._pictures_and_files(box, result, said, report))
                    report["notes"] += notes_in(more)
            return types.CallToolResult(
                content=[said, *more], structured_content=report, is_error=not result.ok
            )

        return await self._elicitor.run(context, work)

    async def write(self, path: str, content: str, encoding: str) -> types.CallToolResult:
        def put(box: Sandbox) -> types.CallToolResult:
            data = content.encode() if encoding == "utf-8" else from_base64(content)
            with box.core.rules.audit.record_transfer(box.backend, "upload", [path]):
                box.write_file(path, data)
            saved = self._save(path.removeprefix(f"{box.workspace}/"))
            return types.CallToolResult(
                content=[text_block(f"Wrote {len(data):,} bytes."), *saved],
                structured_content={"path": path, "size": len(data), "notes": notes_in(saved)},
            )

        self._elicitor.abandon_questions()
        async with self._sandbox() as box, self._in_order, self._writing:
            return await self._with_notes(put, box)

    async def read(self, read: Callable[[Sandbox], types.CallToolResult]) -> types.CallToolResult:
        async with self._sandbox() as box, self._writing:
            return await self._with_notes(read, box)

    async def download(self, path: str, offset: int) -> types.CallToolResult:
        def get(box: Sandbox) -> types.CallToolResult:
            with box.core.rules.audit.record_transfer(box.backend, "download", [path]):
                return types.CallToolResult(content=file_blocks(box, path, offset))

        return await self.read(get)

    def close(self) -> None:
        self._elicitor.abandon_questions()

    async def _with_notes(
        self, work: Callable[[Sandbox], types.CallToolResult], box: Sandbox
    ) -> types.CallToolResult:
        with self._losses.taking_notes() if self._losses else contextlib.nullcontext():
            return await in_thread(_with_notes, work, box)

    def _pictures_and_files(
        self, box: Sandbox, result: Result, said: types.TextContent, report: dict[str, Any]
    ) -> list[types.ContentBlock]:
        """Returns a call's pictures, in the room that the rest of its result leaves, and its files."""
        saved = self._save()
        room = figures.MAX_CHARS - len(
            json.dumps(
                [report, notes_in(saved), *(block.model_dump(mode="json") for block in (said, *saved))]
            )
        )
        return [*figure_blocks(box, pictures.made_by(result)[:_MAX_FIGURES], room), *saved]

    def _save(self, *more: str) -> list[types.ContentBlock]:
        return self._output.save(*more) if self._output else []

    @contextlib.asynccontextmanager
    async def _sandbox(self) -> AsyncIterator[Sandbox]:
        """Lends the sandbox, and turns a failure into a ToolError, whose text reaches the model."""
        try:
            async with self._use() as box:
                yield box
        except (OSError, ValueError, SandboxError) as error:
            raise ToolError("\n".join([printable(str(error)), *getattr(error, "__notes__", ())])) from None


def _with_notes(work: Callable[[Sandbox], types.CallToolResult], box: Sandbox) -> types.CallToolResult:
    """Does work that has no Result of its own to tell what a restart or a restore has lost."""
    try:
        reply = work(box)
    except (OSError, ValueError) as error:
        for note in box.take_notes():
            error.add_note(f"[sandcell] {note}")
        raise
    notes = box.take_notes()
    reply.content += [text_block(f"[sandcell] {note}") for note in notes]
    if reply.structured_content:
        reply.structured_content["notes"] += notes
    return reply
