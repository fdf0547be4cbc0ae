"""Answers the requests to save and to load."""

from collections.abc import Callable

from ....wire import jsontext
from ....wire.messages import Clip, Finished, GuestConfig, LoadVariables, SaveVariables
from ..modules.sources import Sources
from ..unpatched import deep_recursion, unpatched_builtins
from .common import constructors
from .common.scope import BeforeSave
from .load.loading import Loading
from .save.saving import Saving
from .surroundings import Surroundings


class StateRequests:
    """Saves and loads the variables. `path` and `environment` are as they were before any snippet."""

    def __init__(
        self, config: GuestConfig, sources: Sources, path: list[str], environment: dict[bytes, bytes]
    ) -> None:
        self._surroundings = Surroundings(config, sources, path, environment)
        self._saving = Saving(self._surroundings)

    def save(self, request: SaveVariables, fds: list[int], left_out: list[str]) -> Finished:
        """Saves the session.

        `fds` are the snippets' open descriptors. `left_out` names what the caller knows to be lost.
        """

        def work() -> object:
            before = BeforeSave()
            with unpatched_builtins(), deep_recursion():
                return self._saving.run(request, before, fds, left_out)

        constructors.install(request.payload)
        return _reply(work)

    def load(self, request: LoadVariables) -> Finished:
        constructors.install(request.payload)
        return _reply(Loading(request, self._surroundings).run)


def _reply(work: Callable[[], object]) -> Finished:
    try:
        return Finished(payload=jsontext.writer()(work()).encode())
    except BaseException as error:
        return Finished(status="error", error=Clip.of(f"{type(error).__name__}: {error}", 300))
