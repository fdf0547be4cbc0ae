"""A sandbox with no boundary at all, on which each of sandbox.verify's checks must fail."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

from sandbox import Result, Status
from sandbox.wire.frames import FrameReader
from sandbox.wire.messages import Finished

WORKER = """
import ast, os, sys, traceback
from sandbox.wire.frames import encode
from sandbox.wire.messages import Clip, Finished
channel, space = os.dup(1), {}
os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND), 1)
for line in sys.stdin:
    tree, reply = ast.parse(ast.literal_eval(line)), Finished()
    last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
    try:
        exec(compile(tree, "", "exec"), space)
        reply.value = last and Clip(head=repr(eval(compile(ast.Expression(last.value), "", "eval"), space)))
    except Exception:
        reply.status = "error"
        traceback.print_exc(file=sys.stdout)
    os.write(channel, encode(reply))
"""


class OpenSandbox:
    core = types.SimpleNamespace(server=None)

    def __init__(self, backend, mounts=(), **options):
        self.backend = backend
        self._root = Path(tempfile.mkdtemp())
        self.workspace = self._root / "workspace"
        self.workspace.mkdir()
        (self._root / "output").touch()
        for mount in mounts:
            (self.workspace / mount.name).symlink_to(mount)
        self._worker = subprocess.Popen(
            [sys.executable, "-uc", WORKER, self._root / "output"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self.workspace,
            env={**os.environ, "TMPDIR": str(self._root)},
            bufsize=0,
        )

    def python(self, code, **options):
        before, reader = self._names(), FrameReader()
        self._worker.stdin.write(ascii(code).encode() + b"\n")
        while not (reply := reader.pop()):
            reader.feed(self._worker.stdout.read(1 << 16))
        text = (self._root / "output").read_bytes().decode()
        files = list(self._names() - before) if isinstance(reply, Finished) else reply.files
        said = reply if isinstance(reply, Finished) else reply.finished
        value = said.value and said.value.head
        return Result(Status(said.status), stdout=text, value=value, files=files, observation=text)

    def shell(self, command, **options):
        return self.python(f"import subprocess\nsubprocess.run(['bash', '-c', {command!r}]).returncode")

    def add(self, folder):
        shutil.copytree(folder, self.workspace / folder.name)

    def read_file(self, path):
        return (self.workspace / path).read_bytes()

    def write_file(self, path, data):
        (self.workspace / path).write_bytes(data)

    def _names(self):
        return set(os.listdir(self.workspace))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._worker:
            self._worker.send_signal(signal.SIGKILL)
        shutil.rmtree(self._root)
