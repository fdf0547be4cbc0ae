"""`sandcell python` and `sandcell shell`: one input, no model."""

import os
import sys
from argparse import Namespace
from typing import TextIO

from sandbox import Result, Status
from sandbox.text import printable

from .report import CommandError, note, print_json, unseen_lines
from .workspace import open_workspace, read_input

# What a shell reports for the same event.
EXIT_STATUS = {Status.OK: 0, Status.TIMEOUT: 124, Status.DENIED: 126, Status.OUT_OF_MEMORY: 137}


def python(arguments: Namespace) -> int:
    if (name := arguments.input or "").endswith(".py") and os.path.isfile(name):
        raise CommandError(f"the input is code, not a file's name; use: sandcell python < {name}")
    return shell(arguments)


def shell(arguments: Namespace) -> int:
    source = read_input(arguments)
    # Live output mixes the two streams, which is right only where both go to one terminal.
    live = sys.stdout.isatty() and sys.stderr.isatty() and not arguments.json
    shown: list[str] = []

    def show(text: str) -> None:
        shown.append(text)
        print(text, end="", flush=True)

    with open_workspace(arguments) as workspace:
        run = workspace.box.python if arguments.command == "python" else workspace.box.shell
        result = run(source, on_output=show if live else None)
        if not arguments.json:
            _print(result, "".join(shown), live)
    if arguments.json:
        saved = [str(path) for path in workspace.saved]
        print_json({**result.to_dict(), "backend": workspace.box.backend, "saved": saved})
    code = result.exit_code or 1
    return EXIT_STATUS.get(result.status, code if code > 0 else 128 - code)


def _print(result: Result, shown: str, live: bool) -> None:
    if live:
        rest = unseen_lines(result.stdout, result.cuts.get("stdout"), shown)
        rest += unseen_lines(result.stderr, result.cuts.get("stderr"), shown)
        print(
            "\n" if shown[-1:] not in "\n" else "",
            *(f"{line}\n" for line in rest),
            sep="",
            end="",
            flush=True,
        )
    else:
        print(printable(result.stdout), end="", flush=True)
        print(printable(result.stderr), end="", file=sys.stderr, flush=True)
    _print_below(result.value, "" if live else result.stdout, sys.stdout)
    _print_below(result.error, "" if live else result.stderr, sys.stderr)
    if "stdout" in result.cuts or "value" in result.cuts:
        note("the output was cut; raise --output-chars, or write it to a file")
    if result.status is Status.TIMEOUT:
        note("--timeout allows more time")
    elif result.status is Status.OUT_OF_MEMORY:
        note("--memory-mb allows more memory")


def _print_below(text: str | None, above: str, stream: TextIO) -> None:
    if text is not None:
        print(
            "\n" if above[-1:] not in "\n" else "",
            printable(text).removesuffix("\n"),
            sep="",
            file=stream,
            flush=True,
        )
