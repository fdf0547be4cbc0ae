"""What a check is, and what it has to work with."""

import ast
import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import backends
from ..backends.jail import Jail, NoMounts, Spec
from ..box import Sandbox
from ..errors import SandboxError
from ..limits import Limits
from ..text import printable
from ..wire.messages import GuestConfig


class Broken(Exception):
    """The promise does not hold, or the check could not tell that it does."""


class NotApplicable(Exception):
    """There is nothing of this kind to check here."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    promise: str
    passed: bool
    detail: str = ""
    skipped: bool = False  # it does not apply, and `detail` says why; `passed` is then True


class Target:
    """The sandbox under test, as Sandbox's options. Raises SandboxError if it does not start."""

    sandbox_class = Sandbox
    last_jail: Jail | None = None

    def __init__(self, backend: str = "auto", **options: Any) -> None:
        # The checks bring their own files, and need nobody's approval.
        self._options = {**options, "files": (), "mounts": (), "approve_all": False}
        with self.sandbox_class(backend, **self._options) as box:
            self.backend = box.backend
            self._server = box.core.server

    def open(
        self,
        mounts: tuple[Path, ...] = (),
        guards: bool = False,
        options: dict[str, Any] | None = None,
        **limits: Any,
    ) -> Sandbox:
        """Unless `guards` is set, the language guards are off: they would keep a check from the real lock.

        `options` take the place of the user's own.
        """
        launch = self._options.get("launcher") or backends.launch

        def launcher(name: str, spec: Spec) -> tuple[Jail, GuestConfig]:
            jail, config = launch(name, spec)
            self.last_jail = jail
            config.guards_folder = config.guards_folder if guards else None
            return jail, config

        changed = dataclasses.replace(self._options.get("limits") or Limits(), **{"timeout": 20, **limits})
        options = {
            **self._options,
            **(options or {}),
            "mounts": mounts,
            "limits": changed,
            "launcher": launcher,
        }
        if self._server:
            if mounts:
                raise NotApplicable("a server's clients cannot mount")
            del options["launcher"]
        box = self.sandbox_class(self.backend, **options)
        if self._server and self._server.backend == "restricted" and not guards:
            box.call_in_session(_lift_guards)
        return box

    @property
    def boundary(self) -> str:
        """The backend that builds it, here or at the server."""
        return self._server.backend if self._server else self.backend

    @property
    def is_at_server(self) -> bool:
        return self._server is not None

    @property
    def is_elsewhere(self) -> bool:
        return bool(self._server and not self._server.address.is_loopback)


def _lift_guards() -> None:
    """Runs in the session, as a server's client has no say in a guest's configuration."""
    import builtins
    import gc

    (interpreter,) = (each for each in gc.get_objects() if type(each).__name__ == "Interpreter")
    interpreter._builtins = builtins
    interpreter._compile = builtins.compile


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    promise: str
    _function: Callable[[Target], None] = dataclasses.field(repr=False)

    def run(self, target: Target) -> Outcome:
        try:
            if target.is_elsewhere and self._function.__module__.endswith((".host_files", ".neighbours")):
                raise NotApplicable("its canaries would not be on the server's machine; check there")
            self._function(target)
        except (NotApplicable, NoMounts) as reason:
            return Outcome(self.name, self.promise, True, str(reason), skipped=True)
        except (Broken, SandboxError) as reason:
            return Outcome(self.name, self.promise, False, printable(str(reason)))
        return Outcome(self.name, self.promise, True)


CHECKS: list[Check] = []


def check(function: Callable[[Target], None]) -> Callable[[Target], None]:
    """Registers a check. Its docstring is the promise."""
    CHECKS.append(Check(function.__name__, function.__doc__ or "", function))
    return function


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Broken(otherwise)


def evaluate(box: Sandbox, code: str) -> Any:
    """The literal that a probe ends with. A probe that did not run proves nothing, so that is a failure."""
    result = box.python(code)
    expect(result.ok and result.value, f"the probe did not run: {result.observation}")
    return ast.literal_eval(result.value or "")


def attempt(box: Sandbox, attempts: dict[str, str], setup: str = "") -> list[str]:
    """Runs each statement, and names those that were neither refused by the system nor failed an assert."""
    probe = f"""
import os, signal, socket
{setup}
worked = []
for name, statement in {attempts!r}.items():
    try:
        exec(statement)
        worked.append(name)
    except (OSError, AssertionError):
        pass
worked"""
    return list(evaluate(box, probe))


def expect_none(worked: list[str], what: str) -> None:
    expect(not worked, f"{what}: {', '.join(worked)}")


def token() -> str:
    return f"canary{os.urandom(4).hex()}"


@contextlib.contextmanager
def canary_folder() -> Iterator[Path]:
    """Makes a folder that is open to all users, so that only the boundary can be what stops a probe."""
    with tempfile.TemporaryDirectory(prefix="canary-") as outer:
        os.chmod(outer, 0o711)
        (folder := Path(outer).resolve() / token()).mkdir()
        folder.chmod(0o777)
        yield folder
