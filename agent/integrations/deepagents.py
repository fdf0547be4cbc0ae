"""A sandbox backend for deepagents.

deepagents' own BaseSandbox does its file work with `python3 -c` commands, which an allow-list refuses.
Here that work goes through the sandbox's file channel and session, and only `execute` meets the policy.
"""

# ruff: noqa: E402
import base64
import mimetypes
import posixpath
import re
import shlex
import threading
import uuid
from collections.abc import Callable
from typing import Any, Unpack

from sandbox import Result, Sandbox, SandboxOptions, Status
from sandbox.extras import require

require("deepagents", extra="deepagents")

from deepagents.backends import protocol, utils

from sandbox.descriptions import withheld
from sandbox.host import job_commands

from ..sessions.lease import Lease, Leaseholder

_MAX_MEDIA_BYTES = 500 * 1024  # as in deepagents' own backends
_MAX_TEXT_BYTES = 32 << 20
_MAX_FOUND = 100_000
_OFFLOADED = re.compile("/(large_tool_results|conversation_history|blobs)(/|$)")  # deepagents writes to these
_EXIT_CODES = {Status.DENIED: 126, Status.TIMEOUT: 124, Status.OUT_OF_MEMORY: 137}
_ERRORS = {
    FileNotFoundError: protocol.FILE_NOT_FOUND,
    IsADirectoryError: protocol.IS_DIRECTORY,
    PermissionError: protocol.PERMISSION_DENIED,
    NotADirectoryError: protocol.INVALID_PATH,
    ValueError: protocol.INVALID_PATH,
}


class SandcellBackend(Leaseholder, protocol.SandboxBackendProtocol):
    """A backend for `create_deep_agent(backend=...)`. It takes a Sandbox, or the arguments for one."""

    def __init__(self, sandbox: Sandbox | None = None, **options: Unpack[SandboxOptions]) -> None:
        self._lease = Lease(sandbox, **options)
        self.sandbox = self._lease.open()
        self._withheld = withheld.Reminder()
        self._id = f"sandcell-{uuid.uuid4().hex[:12]}"
        self._editing = threading.RLock()  # deepagents runs a reply's calls all at once

    @property
    def id(self) -> str:
        return self._id

    def execute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        result = self.sandbox.shell(self._command(command), timeout=self._timeout(timeout))
        return self._response(command, result)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        result = await self.sandbox.ashell(self._command(command), timeout=self._timeout(timeout))
        return self._response(command, result)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
        responses = [protocol.FileUploadResponse(path) for path, _ in files]
        for response, (path, data) in zip(responses, files, strict=True):
            try:
                self.sandbox.write_file(self._path(path), data)
            except (OSError, ValueError) as error:
                response.error = _ERRORS.get(type(error), str(error))
        return responses

    def download_files(self, paths: list[str]) -> list[protocol.FileDownloadResponse]:
        responses = [protocol.FileDownloadResponse(path) for path in paths]
        for response in responses:
            try:
                response.content = self.sandbox.read_file(self._path(response.path))
            except (OSError, ValueError) as error:
                response.error = _ERRORS.get(type(error), str(error))
        return responses

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> protocol.ReadResult:
        try:
            data = self._read(file_path)
            kind = mimetypes.guess_type(file_path)[0] or ""
            if kind == "application/pdf" or (kind.startswith(("image", "audio", "video")) and b"\0" in data):
                if len(data) > _MAX_MEDIA_BYTES:
                    raise ValueError(f"Binary file exceeds maximum preview size of {_MAX_MEDIA_BYTES} bytes")
                return protocol.ReadResult(
                    file_data={"content": base64.b64encode(data).decode(), "encoding": "base64"}
                )
            text = data.decode("utf-8-sig")
        except (OSError, ValueError) as error:
            return protocol.ReadResult(error=self._explain(file_path, error))
        page = utils.slice_read_response({"content": text, "encoding": "utf-8"}, offset, limit)
        if page.file_data:
            page.file_data["content"] = page.file_data["content"].removesuffix("\n")
        return page

    def write(self, file_path: str, content: str) -> protocol.WriteResult:
        try:
            with self._editing:
                self.sandbox.write_file(self._path(file_path), content.encode())
        except (OSError, ValueError) as error:
            return protocol.WriteResult(error=self._explain(file_path, error))
        return protocol.WriteResult(path=file_path)

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> protocol.EditResult:
        try:
            with self._editing:
                text = self._read(file_path).decode()
                if text.count("\r\n") * 2 > text.count("\n"):  # `read` showed these line ends as \n
                    old_string, new_string = (
                        re.sub("\r?\n", "\r\n", each) for each in (old_string, new_string)
                    )
                if old_string and text.count(old_string) > 1 and not replace_all:
                    raise ValueError("the string appears multiple times. Add context, or set replace_all.")
                edited = utils.perform_string_replacement(text, old_string, new_string, replace_all)
                if isinstance(edited, str):
                    return protocol.EditResult(error=edited)
                self.sandbox.write_file(self._path(file_path), edited[0].encode())
        except (OSError, ValueError) as error:
            return protocol.EditResult(error=self._explain(file_path, error))
        return protocol.EditResult(path=file_path, occurrences=edited[1])

    def delete(self, file_path: str) -> protocol.DeleteResult:
        try:
            with self._editing:
                self.sandbox.remove(self._path(file_path))
        except (OSError, ValueError) as error:
            return protocol.DeleteResult(error=self._explain(file_path, error))
        return protocol.DeleteResult(path=file_path)

    def ls(self, path: str) -> protocol.LsResult:
        try:
            return protocol.LsResult(entries=self._find(self._root(path), deep=False))
        except (OSError, ValueError, TypeError) as error:
            return protocol.LsResult(error=self._explain(path, error))

    def glob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        try:
            matches, truncated = self._matching(pattern, path)
        except (OSError, ValueError, TypeError) as error:
            return protocol.GlobResult(error=self._explain(path or "/", error))
        return protocol.GlobResult(None, matches, truncated, "budget" if truncated else None)

    def grep(
        self,
        pattern: str,
        path: str | None = None,
        glob: str | None = None,
        *,
        max_count: int | None = None,
        ignore_case: bool = False,
    ) -> protocol.GrepResult:
        most = 10_000 if max_count is None else max_count
        try:
            files, truncated = self._matching(glob, path)
            paths = [file["path"] for file in files if "/.git/" not in file["path"]]
            matches: list[protocol.GrepMatch] = []
            for start in range(0, len(paths), 1000):  # a snippet's length is limited
                if len(matches) <= most:
                    batch = paths[start : start + 1000]
                    found = self._inside(_grep, pattern, batch, most + 1 - len(matches), ignore_case)
                    matches += [
                        {"path": str(name), "line": int(n), "text": str(line)} for name, n, line in found
                    ]
        except (OSError, ValueError, TypeError) as error:
            return protocol.GrepResult(error=self._explain(path or "/", error))
        return protocol.GrepResult(matches=matches[:most], truncated=truncated or len(matches) > most)

    def _response(self, command: str, result: Result) -> protocol.ExecuteResponse:
        output = "\n".join(filter(None, [result.stdout + result.stderr, result.error, *result.notes]))
        return protocol.ExecuteResponse(
            output + self._withheld.after(self.sandbox, command, result),
            _EXIT_CODES.get(result.status, 1 if result.exit_code is None else result.exit_code),
            truncated="stdout" in result.cuts or "stderr" in result.cuts,
        )

    def _command(self, command: str) -> str:
        """Wraps the command in `bash -c` if the policy allows it only in that form."""
        if job_commands.job_use(command) or job_commands.command_to_start(command):
            return command
        policy = self.sandbox.policy
        wrapped = shlex.join(["bash", "-c", command])
        return command if policy.check(command).script or not policy.check(wrapped).script else wrapped

    def _timeout(self, asked: int | None) -> float:
        """Returns a command's timeout. The model chooses `asked`, so it can only shorten the limit."""
        limit = self.sandbox.limits.timeout
        return min(asked, limit) if asked and asked > 0 else limit

    def _path(self, path: str) -> str:
        if not path.startswith("/"):
            raise ValueError(f"the path must be absolute, as in {self.sandbox.workspace}/notes.txt")
        path = posixpath.normpath(path)
        return f"{self.sandbox.workspace}/.deepagents{path}" if _OFFLOADED.match(path) else path

    def _root(self, path: str | None) -> str:
        return self._path(path) if path and path.strip("/.") else self.sandbox.workspace

    def _read(self, path: str) -> bytes:
        data = self.sandbox.read_file(self._path(path), head=_MAX_TEXT_BYTES + 1)
        if len(data) > _MAX_TEXT_BYTES:
            raise ValueError(f"it is larger than {_MAX_TEXT_BYTES >> 20} MB. Use head, sed or grep on it.")
        return data

    def _inside(self, function: Callable[..., object], *arguments: object) -> Any:
        with self._editing:
            return self.sandbox.call_isolated(function, *arguments)

    def _find(self, root: str, deep: bool) -> list[protocol.FileInfo]:
        if not (top := self.sandbox.stat(root)).is_dir:
            found = [(root, False, top.size)]
        elif deep:
            found = self._inside(_files_below, root, _MAX_FOUND)
        else:
            found = [(each.path, each.is_dir, each.size) for each in self.sandbox.list_dir(root)]
        entries: dict[str, protocol.FileInfo] = {
            str(path): {"path": str(path), "is_dir": bool(is_dir), "size": int(size or 0)}
            for path, is_dir, size in found
        }
        # A listing has no room for a note. So withheld files are in it, and reading one says why it fails.
        for path in (f"{self.sandbox.workspace}/{name}" for name in self.sandbox.withheld):
            if path.startswith(f"{root}/") if deep else posixpath.dirname(path) == root:
                entries.setdefault(path, {"path": path, "is_dir": False})
        return [entries[path] for path in sorted(entries)]

    def _matching(self, pattern: str | None, path: str | None) -> tuple[list[protocol.FileInfo], bool]:
        root = self._root(path)
        files = self._find(root, deep=True)
        truncated = len(files) >= _MAX_FOUND
        if pattern:
            wanted = utils.compile_grep_include_glob(pattern.removeprefix(root) or pattern)
            files = [
                file for file in files if wanted(file["path"][len(root) + 1 :] or posixpath.basename(root))
            ]
        return files, truncated

    def _explain(self, path: str, error: Exception) -> str:
        if isinstance(error, OSError) and withheld.covers(self.sandbox, path):
            return f"File '{path}': {withheld.REASON}"
        reasons: dict[type, str] = {
            FileNotFoundError: "not found",
            UnicodeDecodeError: "it is not UTF-8 text. Look at it with file, iconv or od.",
        }
        reason = reasons.get(type(error)) or getattr(error, "strerror", None) or error
        if isinstance(error, OSError) and not path.startswith(self.sandbox.workspace):
            return f"File '{path}': {reason}. The workspace is {self.sandbox.workspace}."
        return f"File '{path}': {reason}"


# These run inside the sandbox.


def _files_below(root: str, most: int) -> list[tuple[str, bool, int]]:
    import contextlib
    import itertools
    import os

    def walk() -> Any:  # os.walk recurses in Python 3.11
        folders = [root]
        while folders:
            with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif entry.is_file(follow_symlinks=False):
                        yield entry.path

    return sorted((path, False, os.lstat(path).st_size) for path in itertools.islice(walk(), most))


def _grep(pattern: str, paths: list[str], most: int, ignore_case: bool) -> list[tuple[str, int, str]]:
    import contextlib

    wanted = pattern.casefold() if ignore_case else pattern
    found = []
    for path in paths:
        with contextlib.suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:  # a binary file
                    break
                if wanted in (line.casefold() if ignore_case else line):
                    found.append((path, number, line.rstrip("\n")[:2000]))
                    if len(found) == most:
                        return found
    return found
