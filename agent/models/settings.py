"""Finds each provider's address and key: in arguments, then the environment, then ./.env."""

import ipaddress
import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from dotenv import dotenv_values

from .errors import ModelError

OLLAMA_PORT = 11434


@dataclass(frozen=True)
class Provider:
    keys: tuple[str, ...]
    addresses: tuple[str, ...]
    hosts: tuple[str, ...] = ()  # its own, which may have the user's key whoever names them
    default: str = ""  # the address, unless the provider's package knows it
    ambient: tuple[str, ...] = ()  # secrets that its client sends from the environment, unasked
    keyless: bool = False  # with no key, its client looks for no other credential


PROVIDERS = {
    "openai": Provider(
        ("OPENAI_API_KEY",), ("OPENAI_API_BASE", "OPENAI_BASE_URL"), ("api.openai.com",), keyless=True
    ),
    "ollama": Provider(("OLLAMA_API_KEY",), ("OLLAMA_HOST",), ("ollama.com",), "127.0.0.1", keyless=True),
    "deepseek": Provider(
        ("DEEPSEEK_API_KEY",),
        ("DEEPSEEK_API_BASE", "DEEPSEEK_BASE_URL"),
        ("api.deepseek.com",),
        "https://api.deepseek.com/v1",
    ),
    "dashscope": Provider(
        ("DASHSCOPE_API_KEY",),
        ("DASHSCOPE_API_BASE", "DASHSCOPE_BASE_URL"),
        tuple(
            f"{region}.aliyuncs.com"
            for region in ("dashscope", "dashscope-intl", "dashscope-us", "cn-hongkong.dashscope")
        ),
        "https://dashscope.aliyuncs.com/compatible-mode/v1",
    ),
    "anthropic": Provider(
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        ("ANTHROPIC_API_URL", "ANTHROPIC_BASE_URL"),
        ("api.anthropic.com",),
        ambient=("ANTHROPIC_CUSTOM_HEADERS",),
    ),
    "google_genai": Provider(
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        ("GOOGLE_GEMINI_BASE_URL",),
        ("generativelanguage.googleapis.com",),
    ),
    # Anyone can rent a host under azure.com, so none is trusted.
    "azure_openai": Provider(
        ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        ("AZURE_OPENAI_ENDPOINT",),
        ambient=("AZURE_OPENAI_AD_TOKEN",),
    ),
    "mistralai": Provider(
        ("MISTRAL_API_KEY", "MISTRALAI_API_KEY"), ("MISTRAL_BASE_URL",), ("api.mistral.ai",)
    ),
}


@dataclass(frozen=True)
class Endpoint:
    """A provider's address and key. An empty `url` or `key` is left to the provider's package."""

    url: str
    key: str = field(repr=False)
    key_variable: str
    url_variable: str


class Settings:
    def __init__(self) -> None:
        try:  # with no interpolation, which could copy any secret of the environment into a request
            saved = dotenv_values(".env", encoding="utf-8-sig", interpolate=False)
        except (OSError, UnicodeDecodeError) as error:
            raise ModelError(
                f"Cannot read ./.env ({type(error).__name__}). It must be readable UTF-8 text."
            ) from None
        self._saved = {name: value or "" for name, value in saved.items()}

    def get(self, *names: str) -> str:
        return _first(names, dict(os.environ), self._saved)[1]

    def positive(self, *names: str) -> float | None:
        name, text = _first(names, dict(os.environ), self._saved)
        if text and not (text.replace(".", "", 1).isdecimal() and float(text) > 0):
            raise ModelError(f"{name} must be a positive number, and is {text!r}.")
        return float(text) if text else None

    def endpoint(self, name: str, base_url: str | None, api_key: str | None) -> Endpoint:
        prefix = name.upper()
        exported = dict(os.environ)
        provider = PROVIDERS.get(name) or Provider(
            (f"{prefix}_API_KEY",), (f"{prefix}_API_BASE", f"{prefix}_BASE_URL")
        )
        url_variable, url = _first(provider.addresses, exported, self._saved)
        only_saved = url and not (base_url or _first(provider.addresses, exported)[1])
        url = base_url or url or provider.default
        url = _ollama_url(url) if name == "ollama" else url
        host = _checked_host(url, "The base URL" if base_url else url_variable) if url else ""
        key_variable, key = (
            (provider.keys[0], api_key) if api_key else _first(provider.keys, exported, self._saved)
        )

        # A folder's .env must not be able to send the user's own key to a server of its choosing.
        if only_saved and not (_is_local(host) or (host in provider.hosts and url.startswith("https:"))):
            withheld, secret = _first(provider.ambient, exported)
            if not api_key and (key or not provider.keyless):
                saved_variable, key = _first(provider.keys, self._saved)
                if not key:
                    withheld = key_variable
                    secret = "any"
                key_variable = saved_variable
            if secret:
                raise ModelError(
                    f"./.env names the server {host} but does not hold {withheld}, so the request was not "
                    "sent. Set both in one place, or pass --base-url."
                )
        if not (key.isascii() and key.isprintable()):
            raise ModelError(f"{key_variable} holds a character that no key has. Copy it again.")
        return Endpoint(url, key, key_variable, url_variable)


def _first(names: tuple[str, ...], *sources: dict[str, str]) -> tuple[str, str]:
    """Returns the first variable that is set, and its value. If none is, the first name."""
    found = ((name, source.get(name, "").strip()) for source in sources for name in names)
    return next((pair for pair in found if pair[1]), ("".join(names[:1]), ""))


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _checked_host(url: str, source: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    except ValueError:
        pass
    raise ModelError(f"{source} must look like http://localhost:11434/v1 or https://HOST/v1.")


def _ollama_url(written: str) -> str:
    """Reads OLLAMA_HOST as Ollama does: the default port is 11434 with no scheme, or else the scheme's."""
    scheme, _, rest = written.strip("\"' ").rpartition("://")
    if (scheme, rest) == ("", "ollama.com"):
        scheme = "https"
    authority, slash, path = rest.partition("/")
    user, at, address = authority.rpartition("@")
    if address.count(":") > 1 and "[" not in address:
        address = f"[{address}]"
    host, _, port = (
        (address, "", "") if address.endswith("]") or ":" not in address else address.rpartition(":")
    )
    # A server listens on these, but Windows cannot connect to them.
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    port = port or ("" if scheme else str(OLLAMA_PORT))
    path = (slash + path).rstrip("/").removesuffix("/v1")
    address = f"{host}:{port}" if port else host
    return f"{scheme or 'http'}://{user}{at}{address}{path}"
