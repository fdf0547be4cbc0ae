"""The `sandcell` command.

Each command's module is imported only when it runs, so `sandcell python` never pays for LangChain or rich.
"""

import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from .arguments import parse
from .report import CANNOT_RUN, Terminated, describe, note


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    _prepare_process()
    try:
        arguments = parse(argv)
        if arguments.verbose:
            logging.getLogger("sandcell").setLevel(logging.DEBUG)
        module, function = arguments.run
        status: int = getattr(importlib.import_module(f".{module}", __name__), function)(arguments)
        sys.stdout.flush()
        return status
    except Terminated as stop:
        return 128 + stop.number
    except KeyboardInterrupt:
        note("interrupted")
        return 130
    except BrokenPipeError:
        return 141
    except Exception as error:
        if os.environ.get("SANDCELL_DEBUG"):
            raise
        note(f"error: {describe(error)}")
        return CANNOT_RUN
    finally:
        _drop_unwritable_output()


def _prepare_process() -> None:
    for name in "stdin", "stdout", "stderr":
        if getattr(sys, name) is None:  # Started with it closed, as some daemons do.
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper) and name != "stdin":
            stream.reconfigure(errors="backslashreplace")
    for number in signal.Signals:
        # A signal that is already ignored, as under nohup, stays so.
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _terminate)
    logging.getLogger("sandcell").handlers = [_NoteHandler()]


def _terminate(number: int, frame: object) -> None:
    raise Terminated(number)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def _drop_unwritable_output() -> None:
    """Drops output for a pipe that has closed, or Python's flush at exit would complain of it."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
