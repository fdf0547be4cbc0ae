"""A model's failure, as one line with the remedy."""

import re
from urllib.parse import urlsplit

from sandbox.text import printable


class ModelError(Exception):
    """The model cannot be loaded or did not reply. The message is one line and holds no key."""


def rejects_tools(error: Exception) -> bool:
    """Whether the model, or its server, cannot take `tools`."""
    if isinstance(error, NotImplementedError):  # LangChain's default bind_tools
        return True
    refused = getattr(error, "status_code", None) in (400, 404, 422, 500, 501)
    return refused and bool(re.search(r"tool|function.?call|工具", str(error), re.IGNORECASE))


def overflows_context(error: Exception) -> bool:
    words = r"context.(length|size|window)|prompt is too long|range of input length"
    return bool(re.search(words, str(error), re.IGNORECASE))


def explain(error: Exception, model: object) -> ModelError:
    name = getattr(model, "model_name", None) or getattr(model, "model", None)
    address = urlsplit(str(getattr(getattr(model, "root_client", None), "base_url", "")))
    server = f"server at {address.netloc.rpartition('@')[2]}" if address.netloc else "model's server"
    status, kind = getattr(error, "status_code", None), type(error).__name__
    body = getattr(error, "body", None)
    detail = str(body.get("message", body) if isinstance(body, dict) else error) or kind

    if status in (401, 403):  # the server's own words often quote part of the key
        variable = getattr(model, "key_variable", "the provider's API key")
        return ModelError(f"The {server} refused the API key (HTTP {status}). Check {variable}.")
    if "Timeout" in kind:
        text = f"The {server} timed out. Try again, or raise SANDCELL_MODEL_TIMEOUT (seconds)."
    elif "Connect" in kind:
        text = f"Cannot connect to the {server}. Start it, or check --base-url and OPENAI_API_BASE."
    elif overflows_context(error):
        text = "The request is too long for the model's context. Shorten it, or share long text as a file."
    elif status == 404 or (status == 400 and re.search(r"model.*(not.(exist|found)|invalid)", detail, re.I)):
        text = (
            f"The {server} does not know the model {name!r}. Check --model or OPENAI_MODEL_NAME "
            f"(Ollama: `ollama pull {name}`), and that the base URL ends in /v1. It said: {detail}"
        )
    elif status in (402, 429):
        text = f"The {server} is over its rate limit or quota. Wait, or check the account. It said: {detail}"
    elif status:
        remedy = "Try again later" if status >= 500 else "Check --model and --extra-body"
        text = f"The {server} answered HTTP {status}. {remedy}. It said: {detail}"
    else:
        text = f"The {server} gave no usable reply. Try again, or check the base URL. {kind}: {detail}"
    for value in vars(model).values():
        if hasattr(value, "get_secret_value") and (secret := value.get_secret_value()):
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
    return ModelError(printable(" ".join(text.split()))[:400])
