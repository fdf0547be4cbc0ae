"""Saving and loading a session: its variables, and what its snippets changed around them."""

import contextlib
import os
import sys
from typing import Any

from ...wire import jsontext
from ...wire.messages import Clip, Finished, GuestConfig, LoadVariables, SaveVariables
from .shelter import unpatched_builtins, with_room, without_workspace
from .sources import Sources


class Surroundings:
    def __init__(
        self, config: GuestConfig, sources: Sources, path: list[str], environment: dict[bytes, bytes]
    ) -> None:
        self._config, self._sources = config, sources
        self._path, self._environment = path, environment  # as they were before any snippet

    def run(self, request: SaveVariables | LoadVariables) -> Finished:
        try:
            with unpatched_builtins(), with_room():
                with without_workspace():
                    from . import loading, makers, saving

                    library = makers.install(request.payload, self._sources)
                result: object
                if isinstance(request, SaveVariables):
                    added = [
                        each for each in sys.path if isinstance(each, str) and each and each not in self._path
                    ]
                    result = saving.save(library, self._sources, self._facts(), self._config.memory)
                    result["path"] = list(map(self._relative, added))
                else:
                    sys.path += [
                        os.path.normpath(os.path.join(self._config.workspace, p)) for p in request.path
                    ]
                    facts, result = loading.load(request)
                    self._apply(facts)
            return Finished(payload=jsontext.writer()(result).encode())
        except BaseException as error:
            return Finished(status="error", error=Clip.of(f"{type(error).__name__}: {error}", 300))

    def _facts(self) -> dict[str, object]:
        first = {os.fsdecode(name): os.fsdecode(value) for name, value in self._environment.items()}
        facts: dict[str, object] = {"snippets": self._sources.count}
        with contextlib.suppress(OSError):
            facts["folder"] = self._relative(os.getcwd())
        facts["environment"] = {name: value for name, value in os.environ.items() if first.get(name) != value}
        return facts

    def _apply(self, facts: dict[str, Any]) -> None:
        self._sources.count = max(self._sources.count, facts.get("snippets", 0))
        os.environ.update(facts.get("environment", {}))
        with contextlib.suppress(OSError):
            os.chdir(os.path.join(self._config.workspace, facts.get("folder", ".")))

    def _relative(self, path: str) -> str:
        """The workspace has another path in each sandbox."""
        inside = f"{path}/".startswith(f"{self._config.workspace}/")
        return os.path.relpath(path, self._config.workspace) if inside else path
