"""Tells a front of what a named session has lost, when another front's client was told first."""

import contextlib
import dataclasses
from collections.abc import Iterator

from ..host.observation import MARK
from ..result import Result, State
from ..text import printable
from .attachment import SessionAttachment
from .session import Loss, ServerSession


class LossReader(SessionAttachment):
    """Stands for all the clients of a front that cannot tell its clients apart."""

    def __init__(self, session: ServerSession) -> None:
        self._session = session
        self._told: Loss | None = None

    @classmethod
    def of(cls, session: ServerSession, front: str) -> "LossReader":
        found = session.shared_attachments.setdefault(f"losses of {front}", cls(session))
        assert isinstance(found, cls)
        return found

    @property
    def untold(self) -> list[str]:
        """The notes on the latest loss, unless this front has had them."""
        loss = self._session.last_loss
        return [printable(note) for note in loss.notes] if loss and loss is not self._told else []

    def tell(self, result: Result) -> Result:
        """Returns a call's result with the untold loss in it. Call it in the same turn as the call."""
        notes = [note for note in self.untold if note not in result.notes]
        self._told = self._session.last_loss
        if not notes or result.state is State.LOST:
            return result
        said = "".join(f"\n{MARK} {note}" for note in notes)
        return dataclasses.replace(
            result, state=State.LOST, notes=[*result.notes, *notes], observation=result.observation + said
        )

    @contextlib.contextmanager
    def taking_notes(self) -> Iterator[None]:
        """Counts a loss that comes to light in the block as told, for a reply that passes the notes on."""
        was_up_to_date = not self.untold
        try:
            yield
        finally:
            if was_up_to_date:
                self._told = self._session.last_loss
