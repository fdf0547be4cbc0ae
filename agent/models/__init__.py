"""Chooses the model: from arguments, then the environment, then ./.env, and otherwise the embedded one.

A provider's package takes seconds to import, so each is imported only when it is chosen.
"""

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from sandbox.extras import require

from .errors import ModelError
from .settings import OLLAMA_PORT, PROVIDERS, Endpoint, Settings

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

_TIMEOUT = 180
_RETRIES = 2
_OLLAMA_CONTEXT = 16_384
_OLLAMA_LEAST_DEFAULT = 4096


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
    """Loads a chat model. `name` is a model of the configured endpoint, `provider:model`, or "local".

    Raises:
        ModelError: a setting is missing or wrong, or the embedded model cannot be fetched.
    """
    if is_embedded(name, base_url, api_key):
        from .local import load_local

        return load_local(notify)

    settings = Settings()
    name = name or settings.get("OPENAI_MODEL_NAME")
    provider, _, model = name.partition(":")
    provider = provider.replace("-", "_")
    if ":" not in name or not (provider in PROVIDERS or _langchain_knows(provider)):
        # What follows a colon is then a tag, as in qwen3:8b.
        provider = "openai"
        model = name
    endpoint = settings.endpoint(provider, base_url, api_key)
    if not endpoint.key and (
        provider in ("deepseek", "dashscope") or (provider, endpoint.url) == ("openai", "")
    ):
        raise ModelError(
            f"No API key for {name or 'the model'}. Set {endpoint.key_variable}"
            + (", or --base-url for a local server." if provider == "openai" else ".")
        )
    if not model:
        raise ModelError(
            "No model is named. Set OPENAI_MODEL_NAME or --model; --model local is the embedded one."
        )

    context = settings.positive("SANDCELL_CONTEXT_TOKENS")
    if provider == "ollama":
        asked = (extra_body or {}).get("options", extra_body or {}).get("num_ctx")
        context = asked or context or settings.positive("OLLAMA_CONTEXT_LENGTH") or _OLLAMA_CONTEXT
    elif urlsplit(endpoint.url).port == OLLAMA_PORT:  # its /v1 takes no size, and drops what does not fit
        context = context or settings.positive("OLLAMA_CONTEXT_LENGTH") or _OLLAMA_LEAST_DEFAULT
    timeout = settings.positive("SANDCELL_MODEL_TIMEOUT") or _TIMEOUT
    options = {"model": model, "timeout": timeout, "max_retries": _RETRIES}
    try:
        built = _connect(provider, endpoint, options, dict(extra_body or {}), settings)
    except ModelError:
        raise
    except ImportError as error:
        raise ModelError(" ".join(str(error).split())) from None
    except Exception as error:  # its own text may list the arguments, and so the key
        remedy = "Check its address and --extra-body" if endpoint.key else f"Set {endpoint.key_variable}"
        raise ModelError(f"Cannot set up {name} ({type(error).__name__}). {remedy}.") from None
    return with_context(built, int(context) if context else None)


def is_embedded(name: str | None, base_url: str | None, api_key: str | None) -> bool:
    """Says whether `load_model` takes these for the embedded model."""
    settings = Settings()
    openai = PROVIDERS["openai"]
    name = name or settings.get("OPENAI_MODEL_NAME")
    return name == "local" or not (
        name or base_url or api_key or settings.get(*openai.keys, *openai.addresses)
    )


def with_context(model: "BaseChatModel", tokens: int | None) -> "BaseChatModel":
    """Returns the model with this context size in its profile. Ollama is also asked to make room for it."""
    tokens = tokens or getattr(model, "num_ctx", None)
    if not tokens:
        return model
    changes: dict[str, Any] = {"profile": {**(model.profile or {}), "max_input_tokens": tokens}}
    return model.model_copy(update=changes | ({"num_ctx": tokens} if hasattr(model, "num_ctx") else {}))


def _langchain_knows(provider: str) -> bool:
    from langchain.chat_models.base import _BUILTIN_PROVIDERS

    return provider in _BUILTIN_PROVIDERS


def _connect(
    provider: str, endpoint: Endpoint, options: dict[str, Any], extra_body: dict[str, Any], settings: Settings
) -> "BaseChatModel":
    match provider:
        case "openai" | "dashscope":
            from . import compatible

            return compatible.connect(endpoint, options, extra_body)
        case "azure_openai":
            from . import compatible

            version = settings.get("OPENAI_API_VERSION", "AZURE_OPENAI_API_VERSION")
            return compatible.connect_azure(endpoint, options, extra_body, version)
        case "deepseek":
            from . import deepseek

            return deepseek.connect(endpoint, options, extra_body)
        case "ollama":
            from . import ollama

            return ollama.connect(endpoint, options, extra_body)
        case "anthropic":
            require("langchain_anthropic", extra="anthropic")
            from . import anthropic

            return anthropic.connect(endpoint, options, extra_body)
        case "google_genai":
            require("langchain_google_genai", extra="google")
            from . import google

            return google.connect(endpoint, options, extra_body)
    from langchain.chat_models import init_chat_model

    given: dict[str, Any] = {"base_url": endpoint.url, "api_key": endpoint.key, "extra_body": extra_body}
    options |= {option: value for option, value in given.items() if value}
    return init_chat_model(f"{provider}:{options.pop('model')}", configurable_fields=None, **options)
