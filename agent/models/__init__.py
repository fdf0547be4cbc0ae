"""Chooses the model: from arguments, then the environment, then ./.env, and otherwise the embedded one."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from dotenv import dotenv_values

from .errors import ModelError

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

_ADDRESS = ("OPENAI_API_BASE", "OPENAI_BASE_URL")
_SERVICES = {  # OpenAI-compatible, so they need no package of their own
    "deepseek": ("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    "dashscope": ("https://dashscope.aliyuncs.com/compatible-mode/v1", "DASHSCOPE_API_KEY"),
}
_OLLAMA_PORT = 11434
_RETRIES = 2


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


def load_model(
    name: str | None = None,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    extra_body: Mapping[str, Any] | None = None,
    notify: Callable[[str], object] = _to_stderr,
) -> "BaseChatModel":
    """`name` is a model of the configured endpoint, `provider:model`, or "local".

    Raises:
        ModelError: a setting is missing or wrong, or the embedded model cannot be fetched.
    """
    saved = _read_dotenv()

    def setting(*names: str) -> str:
        values = (source.get(each) for source in (os.environ, saved) for each in names)
        return next((value.strip() for value in values if value and value.strip()), "")

    name = name or setting("OPENAI_MODEL_NAME")
    if name == "local" or not (name or base_url or api_key or setting("OPENAI_API_KEY", *_ADDRESS)):
        from .local import load_local

        return load_local(notify)

    timeout = _positive(setting("SANDCELL_MODEL_TIMEOUT") or "180", "SANDCELL_MODEL_TIMEOUT")
    options: dict[str, Any] = {"timeout": timeout, "max_retries": _RETRIES}
    if extra_body:
        options["extra_body"] = dict(extra_body)
    provider, _, model = name.partition(":") if ":" in name else ("", "", name)
    key_variable = "OPENAI_API_KEY"
    address_variables = ["OLLAMA_HOST"] if provider == "ollama" else _ADDRESS
    addressed_by_user = base_url or any(os.environ.get(each, "").strip() for each in address_variables)
    if provider == "ollama":
        host = setting("OLLAMA_HOST") or "localhost"
        host = host if "://" in host else f"http://{host}" + f":{_OLLAMA_PORT}" * (":" not in host)
        base_url, key_variable = base_url or host, "OLLAMA_API_KEY"
        base_url = base_url.rstrip("/").removesuffix("/v1") + "/v1"
    elif provider in _SERVICES:
        address, key_variable = _SERVICES[provider]
        base_url = base_url or address
    elif provider not in ("", "openai"):
        key = api_key or setting(f"{provider.upper()}_API_KEY")
        given = {option: value for option, value in (("base_url", base_url), ("api_key", key)) if value}
        if built := _from_langchain(provider, model, options | given):
            return built
        model = name  # a tag, as in qwen3:8b

    base_url = base_url or setting(*_ADDRESS)
    hostname, port = _checked_address(base_url) if base_url else ("", None)
    key = api_key or setting(key_variable)
    # A folder's .env must not be able to send the user's own key to a server of its choosing.
    trusted = hostname in ("", "localhost", "127.0.0.1", "::1", "api.openai.com") or provider in _SERVICES
    if key and not api_key and not trusted and not addressed_by_user:
        key = (saved.get(key_variable) or "").strip()
        if not key:
            raise ModelError(
                f"./.env names the server {hostname}, but {key_variable} comes from the environment, so it "
                "was not sent. Set both in one place, or pass --base-url."
            )
    if not key and (not base_url or provider in _SERVICES):
        raise ModelError(
            f"No API key for {name or 'the model'}. Set {key_variable}, or --base-url for a local server."
        )
    if not (key.isascii() and key.isprintable()):
        raise ModelError(f"{key_variable} holds a character that no key has. Copy it again.")
    if not model:
        raise ModelError(
            "No model is named. Set OPENAI_MODEL_NAME or --model; --model local is the embedded one."
        )

    context = setting("SANDCELL_CONTEXT_TOKENS")
    if provider == "ollama" or port == _OLLAMA_PORT:  # it drops what does not fit, without a word
        context = context or setting("OLLAMA_CONTEXT_LENGTH") or "4096"
    if context:
        options["profile"] = {"max_input_tokens": int(_positive(context, "The context size"))}

    from .compatible import connect

    return connect(model, base_url, key, key_variable, options)


def _read_dotenv() -> dict[str, str | None]:
    try:  # with no interpolation, which could copy any secret of the environment into a request
        return dotenv_values(".env", encoding="utf-8-sig", interpolate=False)
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(
            f"Cannot read ./.env ({type(error).__name__}). It must be readable UTF-8 text."
        ) from None


def _positive(text: str, what: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) > 0):
        raise ModelError(f"{what} must be a positive number, and is {text!r}.")
    return float(text)


def _checked_address(base_url: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(base_url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ModelError("The base URL must look like http://localhost:11434/v1 or https://HOST/v1.")


def _from_langchain(provider: str, model: str, options: dict[str, Any]) -> "BaseChatModel | None":
    """None if LangChain knows no such provider."""
    from langchain.chat_models import init_chat_model

    try:
        built: BaseChatModel = init_chat_model(model, model_provider=provider, **options)
    except ImportError as error:
        raise ModelError(" ".join(str(error).split())) from None
    except Exception as error:
        if str(error).startswith("Unsupported"):
            return None
        # Its own text may list the arguments, and so the key.
        raise ModelError(
            f"Cannot set up {provider}:{model} ({type(error).__name__}). Check its API key."
        ) from None
    return built
