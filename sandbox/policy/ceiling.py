"""One policy under another: a client's, under its server's."""

from collections.abc import Sequence
from dataclasses import dataclass

from .checker import Checker, _split
from .git_launcher import FREE_LAUNCHER
from .options import as_meant, launched
from .policy import EVERYTHING, Policy
from .words import Refusal, Word


def within(policy: Policy, ceiling: Policy) -> Policy:
    """Returns a policy that allows what both allow, and asks where either does."""
    if policy == ceiling or EVERYTHING in (ceiling.allow or ()):
        return policy
    return ceiling if EVERYTHING in (policy.allow or ()) else _Both(policy, ceiling)


@dataclass(frozen=True, init=False)
class _Both(Policy):
    ceiling: Policy

    def __init__(self, policy: Policy, ceiling: Policy) -> None:
        super().__init__(policy.allow, policy.also, policy.ask, policy.writes)
        object.__setattr__(self, "ceiling", ceiling)

    def asks_about_function(self, name: str) -> bool:
        return super().asks_about_function(name) or self.ceiling.asks_about_function(name)

    def _checker(self) -> Checker:
        return _BothCheckers(self, self.ceiling)


class _BothCheckers(Checker):
    """The script is written once, so that no word that comes late is seen by only one of the two."""

    def __init__(self, policy: Policy, ceiling: Policy) -> None:
        super().__init__(policy.allow, policy.also, policy.ask, policy.writes)
        self._ceiling = Checker(ceiling.allow, ceiling.also, ceiling.ask, ceiling.writes)
        self.writes = policy.writes and ceiling.writes
        theirs = {_split(entry)[0] for entry in (*self._ceiling.entries, *ceiling.ask)}
        self.entries = [entry for entry in self.entries if _split(entry)[0] in theirs]

    def names(self, program: str) -> bool:
        return super().names(program) or self._ceiling.names(program)

    def may_ask(self, program: str) -> bool:
        return super().may_ask(program) or self._ceiling.may_ask(program)

    def needs_whole_environment(self) -> bool:
        return super().needs_whole_environment() and self._ceiling.needs_whole_environment()

    def program(self, words: Sequence[Word], depth: int) -> list[Word]:
        try:
            theirs = self._ceiling.program(words, depth)
        except Refusal as refusal:
            raise Refusal(f"By the server's policy: {refusal}") from None
        finally:
            self.asked += self._ceiling.asked
            self._ceiling.asked.clear()
        ours = super().program(words, depth)
        # A rule may change how a program runs. The ceiling's changes stand, and ours where it made none.
        arguments = as_meant(words[1:])
        unchanged = [words[0], *arguments], launched("git", FREE_LAUNCHER, arguments)
        return ours if theirs in unchanged else theirs
