"""Sends every way in which a snippet can start a program through the host's policy."""

import contextlib
import os
import posix
import signal
import sys
from _weakref import ReferenceType, ref
from typing import Any

_spawn = posix.posix_spawn
_OWN_ENVIRONMENT: dict[str, str] = {}  # before any snippet can change it
_waitid = os.waitid
_STARTED: list[ReferenceType[Any]] = []  # Popen objects
REPLACED = ("system", "execv", "execve", "posix_spawn", "posix_spawnp")


def _prepared(command: Any, environment: Any, shell: bool) -> Any:
    """Has the host check a command, and prepares its launch. Raises Denied."""
    from .launch import Launch  # a snippet that starts no program need not wait for this

    words = os.fsdecode(command) if shell else [os.fsdecode(word) for word in command]
    if not shell and words[:1] == [sys.executable]:
        words = ["python3", *words[1:]]
    variables = os.environ if environment is None else environment
    return Launch(
        words, {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}, _OWN_ENVIRONMENT
    )


def check_os() -> None:
    execve = posix.execve
    _OWN_ENVIRONMENT.update(os.environ)

    def system(command: Any) -> int:
        with _prepared(command, None, shell=True) as launch:
            options: dict[str, Any] = {"setsigdef": [signal.SIGPIPE]}
            if launch.fds:
                options["setpgroup"] = 0
                options["file_actions"] = [(os.POSIX_SPAWN_DUP2, fd, fd) for fd in launch.fds]
            pid = _spawn(launch.arguments[0], launch.arguments, launch.environment, **options)
        status = os.waitpid(pid, 0)[1]
        launch.raise_refusal()
        return status

    def replace_process(path: Any, argv: Any, env: Any = None) -> None:
        launch = _prepared([path, *argv[1:]], env, shell=False)
        execve(launch.arguments[0], launch.arguments, launch.environment)

    def spawn(path: Any, argv: Any, env: Any, **options: Any) -> int:
        launch = _prepared([path, *argv[1:]], env, shell=False)
        return _spawn(launch.arguments[0], launch.arguments, launch.environment, **options)

    for module in (os, posix):
        vars(module).update(
            zip(REPLACED, (system, replace_process, replace_process, spawn, spawn), strict=True)
        )
    vars(os)["_execvpe"] = replace_process  # it would search PATH first, and ask about each guess


def check_subprocess(subprocess: Any) -> None:
    execute = subprocess.Popen._execute_child
    wait = subprocess.Popen.wait
    names = execute.__code__.co_varnames[1 : execute.__code__.co_argcount]

    def execute_checked(popen: Any, *values: Any) -> None:
        call = dict(zip(names, values, strict=True))
        words = [call["args"]] if isinstance(call["args"], str | bytes | os.PathLike) else list(call["args"])
        command = words[0] if call["shell"] else [call["executable"] or words[0], *words[1:]]
        if words[:1] == ["fc-list"] and _is_matplotlibs_font_search():
            raise FileNotFoundError("fc-list")  # it then looks in the font folders itself
        with _prepared(command, call["env"], call["shell"]) as launch:
            call.update(args=launch.arguments, env=launch.environment, shell=False, executable=None)
            if launch.fds:
                popen._launch = launch
                call.update(pass_fds=(*call["pass_fds"], *launch.fds), close_fds=True)
                if not call["start_new_session"] and not call["preexec_fn"]:
                    call["process_group"] = 0
                elif not call["start_new_session"]:
                    call["preexec_fn"] = _then_own_group(call["preexec_fn"])
            execute(popen, **call)
        _STARTED.append(ref(popen))

    def wait_checked(popen: Any, timeout: float | None = None) -> Any:
        code = wait(popen, timeout)
        if launch := vars(popen).pop("_launch", None):
            launch.raise_refusal()
        return code

    subprocess.Popen._execute_child = execute_checked
    subprocess.Popen.wait = wait_checked
    subprocess._USE_POSIX_SPAWN = False  # that route would be checked a second time
    # A Python that a library starts, as joblib does, is not told the package folders as we were.
    flags = subprocess._args_from_interpreter_flags
    subprocess._args_from_interpreter_flags = lambda: [flag for flag in flags() if flag != "-S"]


def note_children() -> list[tuple[Any, int]]:
    """Returns each object that waits for a child, with the exit code that it must give after a rollback.

    A standby is not their parent, so its wait would fail, and `subprocess` takes that for a success.
    """
    multiprocessing = sys.modules.get("multiprocessing.process")
    if not _STARTED and not multiprocessing:
        return []
    waiting = [popen for each in list(_STARTED) if (popen := each()) and popen.returncode is None]
    _STARTED[:] = [each for each in _STARTED if (popen := each()) and popen.returncode is None]
    waiting += [each._popen for each in list(getattr(multiprocessing, "_children", ())) if each._popen]
    return [(popen, _exit_code(popen.pid)) for popen in waiting if popen.returncode is None]


def _exit_code(pid: int) -> int:
    with contextlib.suppress(OSError):
        if ended := _waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    return -signal.SIGKILL


def end_children(noted: list[tuple[Any, int]]) -> None:
    """Gives each noted child its exit code, in a standby that has taken over."""
    for popen, code in noted:
        popen.returncode = code
    for process in getattr(sys.modules.get("multiprocessing.process"), "_children", ()):
        process._parent_pid = os.getpid()  # or it refuses to say whether it is alive


def _is_matplotlibs_font_search() -> bool:
    """Whether the caller is matplotlib's search for fonts, which is no command of the snippet's.

    It runs during an import, ahead of any hook, and is not to be logged or approved.
    """
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "subprocess":
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "matplotlib.font_manager"


def _then_own_group(prepare: Any) -> Any:
    def both() -> None:
        prepare()  # often os.setsid, which fails in a process that already leads a group
        if os.getpgrp() != os.getpid():
            os.setpgid(0, 0)

    return both
