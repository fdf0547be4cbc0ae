"""Writes changes in the format of `git format-patch`, which both `git am` and `git apply` read."""

import base64
import difflib
import hashlib
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from email.header import Header
from email.utils import format_datetime, formataddr
from typing import NamedTuple

from sandbox.text import printable

from ..renames import find_renames

_MAX_LINES = 50_000  # comparing more would take minutes
_BYTES_A_LINE = 52
_LENGTH_LETTERS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
# git would take such a line of a message for the start of a diff, of another mail, or for a header.
_READ_BY_GIT = re.compile(
    r"^(?=diff -|Index: |---|\+\+\+ |@@ -|>?From[ :]|Subject:|Date:|\[PATCH\])", re.M | re.I
)


class Version(NamedTuple):
    """What a file is at one time."""

    content: bytes
    is_executable: bool

    @property
    def mode(self) -> str:
        return "100755" if self.is_executable else "100644"


@dataclass
class Mail:
    """One commit. A path that is only in `before` is deleted, and one that is only in `after` is new."""

    author: str
    email: str
    date: datetime
    message: str
    before: Mapping[str, Version]
    after: Mapping[str, Version]


def blob_id(content: bytes, algorithm: str) -> str:
    """The name that git gives to this content."""
    return hashlib.new(algorithm, b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()


def write_mail(mail: Mail, algorithm: str) -> bytes:
    """Returns the mail, for a repository that names its objects with this hash."""
    title, _, body = printable(mail.message.replace("\r\n", "\n")).strip().partition("\n\n")
    subject = " ".join(title.split()) or "(no message)"
    if not subject.isascii() or "=?" in subject:
        subject = Header(subject, "utf-8").encode()
    author = " ".join(re.sub(r"[<>]|=\?", "", printable(mail.author)).split())[:60] or "unknown"
    address = re.sub(r"[^\w@.+-]", "", mail.email, flags=re.ASCII)[:200] or "unknown@localhost"
    lines = [
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001",
        f"From: {formataddr((author, address))}",
        f"Date: {format_datetime(mail.date)}",
        f"Subject: [PATCH] {subject}",
        "MIME-Version: 1.0",
        "Content-Type: text/plain; charset=UTF-8",
        "Content-Transfer-Encoding: 8bit",
        "",
        _READ_BY_GIT.sub("> ", body.strip("\n")),
        "---",
        "",
    ]
    return "\n".join(lines).encode() + b"".join(_diffs(mail.before, mail.after, algorithm)) + b"\n"


def _diffs(before: Mapping[str, Version], after: Mapping[str, Version], algorithm: str) -> Iterator[bytes]:
    deleted = {path: before[path].content for path in sorted(before.keys() - after.keys())}
    renames = find_renames(
        deleted, {path: after[path].content for path in sorted(after.keys() - before.keys())}
    )
    for path in sorted(deleted.keys() - set(renames.values())):
        yield from _diff(path, before[path], path, None, algorithm)
    for path in sorted(after):
        source = renames.get(path, path)
        yield from _diff(source, before.get(source), path, after[path], algorithm)


def _diff(
    source: str, old: Version | None, target: str, new: Version | None, algorithm: str
) -> Iterator[bytes]:
    old_name = _quoted(f"a/{source}")
    new_name = _quoted(f"b/{target}")
    header = [f"diff --git {old_name} {new_name}"]
    if new and not old:
        header.append(f"new file mode {new.mode}")
    elif old and not new:
        header.append(f"deleted file mode {old.mode}")
    elif old and new and old.mode != new.mode:
        header += [f"old mode {old.mode}", f"new mode {new.mode}"]
    if source != target:
        header += [f"rename from {_quoted(source)}", f"rename to {_quoted(target)}"]
    old_content = old.content if old else b""
    new_content = new.content if new else b""
    absent = "0" * len(blob_id(b"", algorithm))
    ids = [blob_id(version.content, algorithm) if version else absent for version in (old, new)]
    if ids[0] != ids[1]:
        kept_mode = f" {old.mode}" if old and new and old.mode == new.mode else ""
        header.append(f"index {ids[0]}..{ids[1]}{kept_mode}")
    yield "".join(f"{line}\n" for line in header).encode()
    if old_content == new_content:
        return
    if _goes_as_text(old_content) and _goes_as_text(new_content):
        yield f"--- {old_name if old else '/dev/null'}\n+++ {new_name if new else '/dev/null'}\n".encode()
        yield from _hunks(old_content, new_content)
    else:
        yield b"GIT binary patch\n"
        yield from _literal(new_content)
        yield from _literal(old_content)  # for `git apply --reverse`


def _goes_as_text(content: bytes) -> bool:
    """Says whether a diff can hold it. `git am` would drop the CR of each CRLF, so such a file goes whole."""
    return b"\0" not in content and b"\r" not in content and content.count(b"\n") <= _MAX_LINES


def _hunks(old: bytes, new: bytes) -> Iterator[bytes]:
    lines = difflib.diff_bytes(difflib.unified_diff, old.splitlines(True), new.splitlines(True))
    for line in list(lines)[2:]:
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _literal(content: bytes) -> Iterator[bytes]:
    yield b"literal %d\n" % len(content)
    packed = zlib.compress(content)
    for start in range(0, len(packed), _BYTES_A_LINE):
        piece = packed[start : start + _BYTES_A_LINE]
        yield b"%c%s\n" % (_LENGTH_LETTERS[len(piece) - 1], base64.b85encode(piece, pad=True))
    yield b"\n"


def _quoted(path: str) -> str:
    """Spells a path as git does, with each unusual byte in octal."""
    if re.fullmatch(r"[\w./+=,@-]+", path, re.ASCII):
        return path
    spelled = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in path.encode()
    )
    return f'"{"".join(spelled)}"'
