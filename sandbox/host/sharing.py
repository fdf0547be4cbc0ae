"""Decides what of the host's folders a sandbox gets to see."""

import fnmatch
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import SandboxError

HostPath = str | os.PathLike[str]
MOST_FILES = 100_000
_MOST_HIDDEN = 500
_SECRETS = """
    .env* *.env .ssh .gnupg .aws .azure .kube .docker .oci gcloud .password-store .git-credentials .netrc
    _netrc .npmrc .pypirc .pgpass .my.cnf .htpasswd .vault-token .s3cfg .boto .dockercfg kubeconfig id_rsa*
    id_dsa* id_ecdsa* id_ed25519* *.pem *.key *.p12 *.pfx *.ppk *.jks *.keystore *.kdbx *.tfstate
    *.tfstate.backup credentials credentials.json credentials.toml credentials.csv *_credentials.json
    *_accesskeys.csv client_secret*.json service[-_]account*.json secrets.json secrets.toml secrets.yaml
    secrets.yml .bash_history .zsh_history
"""
_SECRET_NAME = re.compile("|".join(map(fnmatch.translate, _SECRETS.split())), re.IGNORECASE)
# A remote's address in .git/config often holds a token.
_SECRET_PLACES = re.compile(r"/(\.git/(modules/.+/)?config|gh/hosts\.yml|huggingface/(stored_)?tokens?)$")


@dataclass(frozen=True)
class Item:
    name: str  # relative to the workspace
    source: str
    status: os.stat_result


@dataclass
class Share:
    names: list[str] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Mount:
    name: str
    source: str
    hidden: list[str]  # relative to the source


def as_paths(paths: HostPath | Iterable[HostPath]) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if "" in listed:  # Path reads it as ".", so a variable that is not set would share the whole folder
        raise SandboxError('Cannot share an empty path. For the current folder, write ".".')
    return [Path(path).expanduser() for path in listed]


def plan_copy(paths: Iterable[Path], disk_mb: int, taken: Iterable[str] = ()) -> Share:
    """Reads no content, so that a refusal is quick. Raises SandboxError."""
    share, names, size = Share(), set(taken), 0
    for path in paths:
        for item in _items(path, share.withheld):
            if "/" not in item.name:
                _claim(item.name, names)
                share.names.append(item.name)
            share.items.append(item)
            size += disk_cost(item.status.st_size if stat.S_ISREG(item.status.st_mode) else 0)
            if size > disk_mb << 20:
                raise SandboxError(
                    f"{path} does not fit in the workspace's {disk_mb} MB. "
                    "Raise disk_mb (--disk-mb), or share it with mounts= (--mount)."
                )
            if len(share.items) > MOST_FILES:
                raise SandboxError(
                    f"{path} holds over {MOST_FILES:,} files. Share it with mounts= (--mount)."
                )
    return share


def plan_mounts(paths: Iterable[Path]) -> list[Mount]:
    mounts, names = [], set[str]()
    for path in paths:
        source = _resolve(path)
        name = os.path.basename(os.path.abspath(path))
        if not name:
            raise SandboxError(f"Cannot mount {path}: name a folder below it.")
        _claim(name, names)
        hidden = set()
        for entry, relative, unfit in _walk(source):
            if entry.is_symlink():  # it leads nowhere outside, but may be a secret's name for a plain file
                if _is_secret(entry.path) and (target := Path(os.path.realpath(entry))).is_relative_to(
                    source
                ):
                    hidden |= {target.relative_to(source).as_posix()} if target.exists() else set()
            elif unfit:
                hidden.add(relative)
            if len(hidden) > _MOST_HIDDEN:
                raise SandboxError(f"{path} holds over {_MOST_HIDDEN} secret files. Mount a folder below it.")
        outermost = [each for each in hidden if not any(each.startswith(f"{other}/") for other in hidden)]
        mounts.append(Mount(name, source, sorted(outermost)))
    return mounts


def disk_cost(size: int) -> int:
    return max(4096, size + -size % 4096)


def _claim(name: str, names: set[str]) -> None:
    if name in names:
        raise SandboxError(
            f"Two shared paths are both named {name}. Rename one, or share their parent folder."
        )
    names.add(name)


def _resolve(path: Path) -> str:
    if not path.exists():
        raise SandboxError(f"Cannot share {path}: there is no such file or folder.")
    if not (path.is_file() or path.is_dir()):
        raise SandboxError(f"Cannot share {path}: it is not a regular file or a folder.")
    if not os.access(path, os.R_OK):
        raise SandboxError(f"Cannot share {path}: permission denied.")
    return os.path.realpath(path)


def _is_secret(path: str) -> bool:
    return bool(
        _SECRET_NAME.match(os.path.basename(path)) or _SECRET_PLACES.search(path.replace(os.sep, "/"))
    )


def _items(path: Path, withheld: list[str]) -> Iterator[Item]:
    source = _resolve(path)
    prefix = "" if path == Path() else f"{os.path.basename(os.path.abspath(path))}/"
    if prefix == "/":
        raise SandboxError(f"Cannot share {path}: name a folder below it.")
    if prefix:
        yield Item(prefix[:-1], source, os.stat(source))
    for entry, relative, unfit in _walk(source):
        if entry.is_symlink() and not unfit:  # copied as a file, if it leads to one that is shared anyway
            target = Path(os.path.realpath(entry))
            steps = (target, *target.parents)[: len(target.parts) - len(Path(source).parts)]
            unfit = not (target.is_relative_to(source) and target.is_file()) or any(
                map(_is_secret, map(str, steps))
            )
        if unfit:
            withheld.append(prefix + relative)
        else:
            yield Item(
                prefix + relative, os.path.realpath(entry) if entry.is_symlink() else entry.path, entry.stat()
            )


def _walk(source: str) -> Iterator[tuple[os.DirEntry[str], str, bool]]:
    """Each entry, its relative name, and whether it is a secret, a special file or a closed folder."""
    pending = [(source, "")] if os.path.isdir(source) else []
    while pending:
        folder, prefix = pending.pop()
        with os.scandir(folder) as entries:
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                plain = (
                    os.access(entry, os.R_OK | os.X_OK)
                    if is_folder
                    else entry.is_symlink() or entry.is_file()
                )
                unfit = not plain or _is_secret(entry.path)
                yield entry, prefix + entry.name, unfit
                if is_folder and not unfit:
                    pending.append((entry.path, f"{prefix}{entry.name}/"))
