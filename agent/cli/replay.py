"""Runs the steps of an exported chat, in a sandbox.

Scripts and notebooks that `/export` wrote import this, so its public names must stay as they are.
"""

import contextlib
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Unpack

from sandbox import Approval, Result, Sandbox, SandboxOptions
from sandbox.descriptions import pictures
from sandbox.text import printable


class Replay:
    """Runs an exported chat's steps in a sandbox, which is made with the arguments of `Sandbox`.

    `save` puts what the steps wrote in a new temporary folder.
    """

    def __init__(self, **options: Unpack[SandboxOptions]) -> None:
        self.box = Sandbox(**options)
        self.folder = Path(tempfile.mkdtemp(prefix="sandcell-"))
        self._shell: Any = None  # IPython's, in a notebook

    def add(self, sources: Mapping[str, str]) -> None:
        """Copies in files and folders, each under its name. Of one with no name, what it holds is copied."""
        with tempfile.TemporaryDirectory() as links, contextlib.chdir(sources.get("", ".")):
            paths = []
            for name, source in sources.items():
                path = Path(source) if name else Path()
                if path.name != name:  # it was shared through a link
                    (path := Path(links, name)).symlink_to(source)
                paths.append(path)
            self.box.add(*paths, replace=True)

    def move(self, **options: Unpack[SandboxOptions]) -> None:
        """Goes on in a sandbox with other options, as the chat did when it was resumed with other flags."""
        self.save()
        with self.box as old:
            self.box = old.fork(**options)
        self.box.take_written()

    def python(self, code: str, approved: Collection[str] = ()) -> None:
        """Runs a snippet. Of what asks for a yes on the way, only the commands in `approved` get one."""
        self._run("python", code, approved)

    def terminal(self, command: str, approved: Collection[str] = ()) -> None:
        """Runs a command. `approved` is as for `python`."""
        self._run("terminal", command, approved)

    def save(self) -> None:
        """Copies out the files that were written since the last time."""
        for path in self.box.save_files(self.box.take_written(), self.folder):
            print(printable(f"Saved {path}"), file=sys.stderr)

    def close(self) -> None:
        with self.box:
            self.save()

    def register_magics(self, shell: Any) -> None:
        """Has a notebook run the cells that start with `%%sandbox` or `%%sandbox_terminal` as steps."""

        def run(tool: str, body: str) -> _Value | None:
            result = self._run(tool, body.removesuffix("\n"), ())
            return None if result.value is None else _Value(result.value)

        self._shell = shell
        shell.register_magic_function(lambda _, body: run("python", body), "cell", "sandbox")
        shell.register_magic_function(lambda _, body: run("terminal", body), "cell", "sandbox_terminal")

    def _run(self, tool: str, source: str, approved: Collection[str]) -> Result:
        yeses = Counter(approved)

        def approve(request: Approval) -> bool:
            yeses[request.input] -= 1  # each was for one time
            return (request.tool, request.input) == (tool, source) or yeses[request.input] >= 0

        def show(stream: str, text: str) -> None:
            print(printable(text), end="", file=getattr(sys, stream), flush=True)

        run = self.box.python if tool == "python" else self.box.shell
        result = run(source, on_stream=show, approve=approve)
        for text in filter(None, [result.error, *result.notes]):
            show("stderr", f"{text}\n")
        if self._shell:
            for path in pictures.made_by(result):
                if picture := pictures.read(self.box, path):
                    self._shell.display_pub.publish({picture.kind: picture.base64})
            self.save()
        elif result.value is not None:
            show("stdout", f"{result.value}\n")
        return result


class _Value:
    """A step's last value, as a notebook shows it."""

    def __init__(self, text: str) -> None:
        self._text = printable(text)

    def __repr__(self) -> str:
        return self._text
