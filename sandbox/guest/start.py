"""Turns a bare Python into a supervisor or a template, and hands the supervisor its untrusted code."""

import gc
import os
import signal
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from ..wire import blocking
from ..wire.frames import FrameReader, encode
from ..wire.messages import (
    VERSION,
    Booted,
    FilesystemConfig,
    GuestConfig,
    RunHelper,
    StartFailed,
    TemplateConfig,
)
from . import libraries
from .interpreter import helpers, scripts, snippets
from .linux import cgroups, mounts
from .linux.trees import remove_tree
from .supervisor.case_starter import RunScript
from .supervisor.children import StartError
from .supervisor.interpreter import UntrustedCode
from .supervisor.requests import Supervisor

if TYPE_CHECKING:
    from .template import Template


def main(compiled: bytes) -> None:
    _reset_signals()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit())
    supervisor = host_folder = template = None
    try:
        blocking.send(1, Booted(payload=compiled))
        config = _read_config()
        libraries.add_folders(config.site_packages)
        if config.guards_folder:
            _load_guards(config.guards_folder)
        if isinstance(config, TemplateConfig):
            from .template import Template

            (template := Template(config)).serve()
            config = _read_config()
        assert isinstance(config, GuestConfig)
        if config.own_folder and template and template.host_folder:
            os.mkdir(config.own_folder, 0o700)
            host_folder = config.own_folder
            for folder in config.writable:
                os.mkdir(folder)
            os.environ["HOME"] = os.environ["TMPDIR"] = config.writable[-1]
        _check_folders(config)
        if config.venv:
            libraries.enter_venv(config.venv, config.added_packages)
            os.environ["SANDCELL_WORKSPACE"] = config.workspace  # by which its Python finds a project
        gc.freeze()  # the collector would otherwise unshare these pages in every fork
        gc.enable()
        supervisor = Supervisor(
            config, _untrusted_code(config, template), shares_host_root=host_folder is not None
        )
        supervisor.serve()
    except StartError as error:
        os.write(1, encode(StartFailed(reason=str(error))))
        sys.exit()
    finally:
        if supervisor:
            supervisor.end_children()
        if host_folder:
            remove_tree(host_folder)
        if isinstance(ending := sys.exception(), SystemExit) and not ending.code:
            os._exit(0)


def _read_config() -> FilesystemConfig:
    cgroups.accept(0)
    try:
        config = blocking.receive(0, FrameReader())
    except (EOFError, ConnectionError):
        sys.exit()
    if not isinstance(config, FilesystemConfig) or config.version != VERSION:
        raise StartError("its launcher is of another release. Install the same Sandcell on every machine.")
    return config


def _untrusted_code(config: GuestConfig, template: "Template | None") -> UntrustedCode:
    reseed = template.reseed if template else lambda: None

    project = [os.path.normpath(f"{config.workspace}/{path}") for path in config.project_paths]

    def interpreter() -> None:
        reseed()
        libraries.add_folders([*config.added_packages, *project])
        snippets.main(config)

    def script(source: bytes) -> RunScript:
        compiled = scripts.Script(config, source, reseed)
        libraries.add_folders([*config.added_packages, *project])  # only now, as nothing more is imported
        sys.path.insert(0, config.workspace)
        return compiled.run

    def helper(call: RunHelper) -> None:
        reseed()
        libraries.add_folders(config.added_packages)
        helpers.main(call, config.workspace)

    return UntrustedCode(
        interpreter, helper, script, template.prove_once if template else lambda proof: proof()
    )


def _check_folders(config: GuestConfig) -> None:
    try:
        for folder in config.writable if config.size_folders else ():
            mounts.resize(folder, config.disk_backstop)
    except OSError as error:
        raise StartError(
            f"its folders cannot be capped ({error.strerror}). Install bubblewrap 0.7 or later."
        ) from None
    for mount in config.mounts:
        path = f"{config.workspace}/{mount.name}"
        if not os.access(path, os.R_OK | (os.X_OK if os.path.isdir(path) else 0)):
            raise StartError(
                f"the sandbox's user may not read the mount {mount.name}. "
                "Let other users read it, or share it with files= (--file)."
            )


def _load_guards(folder: str) -> None:
    """Imports RestrictedPython before the lock, so that its folder need not be open to snippets."""
    # Only its transformer: the rest imports `random` and more, which every standby's fork would pay for.
    package = sys.modules["RestrictedPython"] = ModuleType("RestrictedPython")
    package.__path__ = [folder]
    sys.modules["textwrap"] = ModuleType("textwrap")  # slow to load, and only for a rewrite that we turn off
    __import__(f"{__package__}.interpreter.restricted.guards")
    del sys.modules["textwrap"]


def _reset_signals() -> None:
    """Unblocks the signals that came blocked or ignored, from a server's thread or from `nohup`."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python ignores these itself
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
