"""What a session has lost outside a call, kept until a result can tell of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..text import first_few

Loss = Literal["none", "some", "all"]  # of the changes that earlier calls reported as made
_ORDER: Sequence[Loss] = ("none", "some", "all")
_MAX_NOTES = 10
_MAX_NAMES = 50
_MAX_REASONS = 5
EVERYTHING_GONE = "The sandbox ended and was started anew, with only the shared files and no variables."


@dataclass
class PendingNotes:
    """What the next result must say."""

    loss: Loss = "none"
    notes: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # why each variable did not come back
    fails_flush: bool = False  # this process has lost finished changes, and no flush has raised for them

    def __bool__(self) -> bool:
        return bool(self.loss != "none" or self.notes or self.missing)

    def add(self, other: "PendingNotes") -> None:
        self.loss = max(self.loss, other.loss, key=_ORDER.index)
        self.notes = list(dict.fromkeys([*self.notes, *other.notes]))[-_MAX_NOTES:]
        self.missing = self.missing | other.missing
        self.fails_flush |= other.fails_flush

    def sentences(self) -> list[str]:
        """Returns the notes, and one on the variables. The caller words a loss of everything."""
        if not self.missing:
            return list(self.notes)
        names = [name[:60] for name in self.missing]
        for index, reason in enumerate(list(self.missing.values())[:_MAX_REASONS]):
            names[index] += f" ({' '.join(reason.split())[:100]})"
        listed = first_few(names, _MAX_NAMES, "; ")
        return [*self.notes, f"The session was restored without these variables: {listed}. Make them again."]

    def in_words(self) -> list[str]:
        """Returns everything, for a reader that gets no Result."""
        return [EVERYTHING_GONE, *self.sentences()] if self.loss == "all" else self.sentences()
