"""The interface through which a connection reaches the store. `state/session.py` implements it."""

from typing import Protocol

from .mutations import Mutation


class SessionPersistence(Protocol):
    """Keeps a sandbox in a store. The connection calls all but the last three methods during a turn."""

    has_another_reader: bool  # a result's notes are also due to someone who will not see that result

    def catch_up(self) -> None:
        """Goes to the store's latest state, if another worker has gone on to it."""

    def before_change(self, change: Mutation) -> None: ...

    def after_change(self) -> None: ...

    def refill(self) -> bool:
        """Puts the last stored state into a new guest. Returns False if there is none."""

    def refill_variables(self, with_this_call: bool) -> bool:
        """Puts the stored variables into a guest that has lost only those. Returns whether it could."""

    def flush(self) -> None: ...

    def close(self, save: bool = True) -> None: ...

    def delete(self) -> None: ...
