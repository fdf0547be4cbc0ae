"""Unpickles a saved session. An entry that cannot come back here does not stop the others."""

import contextlib
import gc
import os
import sys
from _pickle import Unpickler
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .....wire.messages import LoadVariables
from ... import errors
from ...unpatched import deep_recursion, unpatched_builtins, without_workspace
from .. import entries
from ..common import constructors
from ..common.blocks import SavedStreams
from ..common.constructors import LoadScope
from ..common.folders import folder_here
from ..common.scope import EntryKey
from ..reducers import generators
from ..surroundings import Surroundings
from .renamed import module_now

if TYPE_CHECKING:
    from .trials import TrialSteps

_FIRST_SURROUNDINGS = EntryKey("surroundings", "", "")  # the last pickle of format 1
_MOVED = "paths in it now start with {}; one inside a longer text or a table is still the old one"
_TRIALS_SHARE = 0.1  # of the time for a load, which one step of a trial may take
_ABANDONED: list[object] = []  # made by a pass that failed. Their finalizers would act on the session's files


class _Unpickler(Unpickler):
    def persistent_load(self, made: object) -> object:
        return made

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module_now(module), name)


class Loading:
    """One load, into an interpreter that has run nothing."""

    def __init__(self, request: LoadVariables, surroundings: Surroundings) -> None:
        self._request = request
        self._surroundings = surroundings
        self._streams = SavedStreams(request.streams, request.mapped)
        self._missing = dict(request.missing)
        self._left_out: list[str] = []
        self._moved: dict[bytes, str] = {}  # the writable folders that lie elsewhere here, old and new
        self._steps: TrialSteps | None = None

    def run(self) -> dict[str, object]:
        """Loads the session. Returns why any variable is missing, and what else is."""
        if self._request.streams:
            gc.disable()  # it would look through the new objects again and again
            try:
                with unpatched_builtins(), deep_recursion():
                    load = self._load_first_format if self._request.version == 1 else self._load
                    if self._request.with_trials:
                        self._find_fatal_steps(load)
                    rest = load()
            finally:
                gc.enable()
                self._streams.close()
                constructors.set_load(None)
            for key, value in rest.items():  # these may change what the lines above rely on
                with self._noting(key):
                    if not entries.apply(key, value):
                        self._left_out.append(key.phrase())
            if self._request.reseeds and generators.ENTRY in rest:
                with self._noting(generators.ENTRY):
                    generators.reseed(rest[generators.ENTRY])
        errors.MISSING.update(self._missing)
        return {"missing": self._missing, "left_out": self._left_out}

    def _find_fatal_steps(self, load: Callable[[], object]) -> None:
        with without_workspace():
            from .trials import TrialSteps

        self._steps = TrialSteps()
        self._steps.find_fatal(load, self._request.timeout * _TRIALS_SHARE)

    def _begin(self) -> LoadScope:
        surroundings = self._surroundings
        constructors.set_load(
            load := LoadScope(surroundings.sources, surroundings.config.writable, self._streams)
        )
        return load

    def _load(self) -> dict[EntryKey, Any]:
        """Loads format 2. Returns the entries that are still to be applied."""
        self._begin()
        plan = _Unpickler(self._streams.file(1)).load()
        self._surroundings.prepare(plan["surroundings"])
        keys = [EntryKey(*key) for key in plan["keys"]]
        largest = sorted(range(len(keys)), key=lambda at: -plan["sizes"][at])[: self._request.without_largest]
        self._moved = {
            old: new
            for number, old in enumerate(plan.get("folders", ()))
            if (new := folder_here(number)) != old.decode()
        }
        self._streams.sought = set(self._moved)
        values = self._unpickle(keys, plan["buffers"], largest)
        self._surroundings.import_submodules(plan["surroundings"])
        if plan["lost_last"]:
            errors.MISSING["_"] = plan["lost_last"]
            self._left_out.append(EntryKey("last", "", "_").phrase())
        return self._bind({key: values[key] for each in plan["order"] if (key := EntryKey(*each)) in values})

    def _load_first_format(self) -> dict[EntryKey, Any]:
        workspace = self._surroundings.config.workspace
        sys.path += [os.path.normpath(os.path.join(workspace, each)) for each in self._request.path]
        keys = [*(EntryKey("variable", "", name) for name in self._request.names), _FIRST_SURROUNDINGS]
        values = self._unpickle(keys, range(1, len(self._streams)), [])
        facts = values.pop(_FIRST_SURROUNDINGS, {})
        self._surroundings.prepare(facts)
        self._surroundings.import_submodules(facts)
        if helpers := sys.modules.get("matplotlib._pylab_helpers"):  # their pictures came with the files
            for manager in helpers.Gcf.get_all_fig_managers():
                manager.canvas.figure.stale = False
        for module in facts.keys() & {"random", "numpy.random"}:
            values[EntryKey("setting", module, f"the state of {module}")] = facts[module]
        return self._bind(values)

    def _unpickle(
        self, keys: list[EntryKey], buffers: Sequence[int], too_large: list[int]
    ) -> dict[EntryKey, Any]:
        """Returns the entries that came back, and notes the others."""
        load = self._begin()
        values = {}
        if not too_large and not self._steps:
            with contextlib.suppress(Exception):
                unpickler = _Unpickler(self._streams.file(0), buffers=map(self._streams.read, buffers))
                for key in keys:
                    values[key] = unpickler.load()
                    self._bind_early(key, values[key])
            unpickler = None  # type: ignore[assignment]
        if len(values) < len(keys):
            self._undo(load, values)
            load = self._begin()
            values = self._load_what_works(keys, buffers, too_large)
        for finish in load.afterwards:
            try:
                finish()
            except Exception as error:
                self._left_out.append(f"a part of an object ({type(error).__name__}: {error})")
        self._left_out += load.notes
        moved = load.moved | {old.decode(): self._moved[old] for old in sorted(self._streams.found)}
        self._left_out += [f"the folder {old} ({_MOVED.format(new)})" for old, new in moved.items()]
        return values

    def _bind_early(self, key: EntryKey, value: object) -> None:
        """Binds a name at once, for the session's own code that later pickles run, such as a `__hash__`."""
        if (space := self._own_namespace(key)) is not None:
            space[key.name] = value

    def _own_namespace(self, key: EntryKey) -> dict[str, Any] | None:
        is_own = key.kind == "variable" or key.owner in self._surroundings.ownership.own_modules
        return entries.namespace_of(key) if is_own else None

    def _undo(self, load: LoadScope, values: dict[EntryKey, Any]) -> None:
        """Takes back what a failed pass has bound, before a second begins."""
        _ABANDONED.extend(load.with_finalizers)
        for key in values:
            if type(values[key]) is not ModuleType and (space := self._own_namespace(key)):
                space.pop(key.name, None)
        values.clear()
        load.afterwards.clear()
        if pyplot := sys.modules.get("matplotlib.pyplot"):  # or each figure of format 1 would be open twice
            pyplot.close("all")
        gc.collect()

    def _load_what_works(
        self, keys: list[EntryKey], buffers: Sequence[int], too_large: list[int]
    ) -> dict[EntryKey, Any]:
        with without_workspace():
            from .recovery import load_what_works

        file = self._streams.file(0)
        found = load_what_works(file, map(self._streams.read, buffers), len(keys), too_large, self._steps)
        values = {}
        for key, value, fault in zip(keys, *found, strict=True):
            if not fault:
                values[key] = value
            elif key.kind == "variable":
                self._missing[key.name] = fault
            elif key == _FIRST_SURROUNDINGS:
                self._left_out.append("the working directory, the environment and the state of random")
            elif key.kind != "order" and not (key.kind == "setting" and "No module named" in fault):
                self._left_out.append(key.phrase())
        return values

    def _bind(self, values: dict[EntryKey, Any]) -> dict[EntryKey, Any]:
        """Binds the names in their old order, and returns the other entries."""
        rest = {}
        for key, value in values.items():
            with self._noting(key):
                if (space := entries.namespace_of(key)) is None:
                    rest[key] = value
                else:
                    space.pop(key.name, None)
                    space[key.name] = value
        return rest

    @contextlib.contextmanager
    def _noting(self, key: EntryKey) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._left_out.append(key.phrase())
