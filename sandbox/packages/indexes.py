"""The user's settings for pip, as the variables that uv reads. uv's own settings come first."""

import configparser
import os
import sys
from pathlib import Path

from ..errors import PackageError

_FOR_UV = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
    "keyring-provider": "UV_KEYRING_PROVIDER",
}
_OLDER = {"UV_DEFAULT_INDEX": "UV_INDEX_URL", "UV_INDEX": "UV_EXTRA_INDEX_URL"}
_SYSTEM_CERTIFICATES = {"UV_SYSTEM_CERTS", "UV_NATIVE_TLS"}  # the second is its older name
_TRUE = ("1", "true", "yes", "on", "y", "t")


def for_uv() -> tuple[list[str], dict[str, str]]:
    """Options and an environment. An address may hold a password, so none goes on a command line."""
    settings = _pip_settings()
    environment = dict(os.environ)
    for name, variable in _FOR_UV.items():
        if (words := settings.get(name, "").split()) and not {variable, _OLDER.get(variable)} & {*os.environ}:
            if name == "find-links":  # uv runs in another folder, and stops at one that is not there
                words = [w if "://" in w else os.path.abspath(os.path.expanduser(w)) for w in words]
                words = [word for word in words if "://" in word or os.path.exists(word)]
            if name == "extra-index-url":
                words = [w for w in words if not w.startswith("file:///") or os.path.exists(w[7:])]
            if words and not (name == "keyring-provider" and words != ["subprocess"]):
                environment[variable] = ("," if name == "find-links" else " ").join(words)
    if settings.get("extra-index-url"):  # pip looks in every index, and uv only in the first with that name
        environment.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
    if not environment.keys() & _SYSTEM_CERTIFICATES:  # pip trusts them, and a company's proxy needs that
        environment |= dict.fromkeys(_SYSTEM_CERTIFICATES, "1")
    options = ["--no-index"] if settings.get("no-index", "").lower() in _TRUE else []
    return options, environment


def _pip_settings() -> dict[str, str]:
    parser = configparser.RawConfigParser()
    try:
        parser.read(_pip_files(), encoding="utf-8")
    except (configparser.Error, UnicodeError) as error:
        raise PackageError(f"pip's configuration cannot be read ({type(error).__name__}).") from None
    pairs = [pair for section in ("global", "install") if section in parser for pair in parser.items(section)]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_") and value]
    return {name.lower().replace("_", "-").removeprefix("--"): value for name, value in pairs}


def _pip_files() -> list[Path]:
    """Returns pip's configuration files in its own order, in which the last wins."""
    home = Path(os.path.expanduser("~"))
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return []
    if sys.platform == "win32":
        name = "pip.ini"
        shared = [Path(os.environ.get("PROGRAMDATA", "C:/ProgramData"), "pip")]
        own = [home / "pip", Path(os.environ.get("APPDATA", home), "pip")]
    else:
        folders = os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg"
        name = "pip.conf"
        shared = [*(Path(each, "pip") for each in folders.split(":")), Path("/etc")]
        own = [home / ".pip", Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "pip")]
    if sys.platform == "darwin":
        shared.append(Path("/Library/Application Support/pip"))
        own.append(home / "Library/Application Support/pip")
    found = [*shared, *([] if os.path.isfile(chosen) else own), Path(sys.prefix)]
    files = [folder / name for folder in found]
    return [*files, Path(chosen)] if chosen else files
