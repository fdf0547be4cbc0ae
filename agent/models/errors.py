"""A model's failure, as one line with the remedy."""

import re
from urllib.parse import urlsplit

from sandbox.text import printable

_TOOLS = r"[`'\"]*(?:tools|tool[ _-]?(?:use|call(?:s|ing)?)|function[ _-]?call(?:s|ing)?|functions)[`'\"]*"
# Each is a server's way to say that it takes no tools at all. A fault that merely mentions one is not.
_NO_TOOLS = re.compile(
    rf"(?:not|n't|no endpoints found that) support (?:the )?{_TOOLS}(?![\w.]\w)"
    rf"|(?<![\w.])(?<!parallel ){_TOOLS} (?:param(?:eter)? )?(?:is |are )?"
    r"(?:not (?:yet |currently )?(?:supported|enabled|allowed|permitted)|unsupported)"
    r"|(?:unsupported|unrecognized|unknown|unexpected) (?:request |keyword )?"
    r"(?:param(?:eter)?|argument|field)(?: supplied)?:? [`'\"]*tools(?![\w\[]|\.\w)"
    r"|extra_forbidden.{0,30}['\"]tools['\"][\])]|requires --(?:jinja|enable-auto-tool-choice)"
    r"|不支持\s*(?:工具|函数调用|tools|function.?call)",
    re.IGNORECASE,
)
_ONLY_FOR_NOW = re.compile(r"temporar|try again|retry|暂时|稍后", re.IGNORECASE)


class ModelError(Exception):
    """The model cannot be loaded or did not reply. The message is one line and holds no key."""


def _status(error: BaseException | None) -> int:
    """The HTTP status, or 0. Google's package has it in `code`, and often only on the cause."""
    while error:
        for value in (getattr(error, "status_code", None), getattr(error, "code", None)):
            if isinstance(value, int) and value >= 400:
                return value
        error = error.__cause__
    return 0


def rejects_tools(error: Exception) -> bool:
    """Whether the model, or its server, has said that it cannot take `tools`."""
    if isinstance(error, NotImplementedError):  # LangChain's default bind_tools
        return True
    said = str(error)
    is_refusal = _status(error) in (400, 404, 422, 500, 501)  # llama.cpp refuses with 500
    return is_refusal and bool(_NO_TOOLS.search(said)) and not _ONLY_FOR_NOW.search(said)


def overflows_context(error: Exception) -> bool:
    words = r"context.(length|size|window)|prompt is too long|range of input length"
    return "ContextOverflow" in type(error).__name__ or bool(re.search(words, str(error), re.IGNORECASE))


def is_passing(error: Exception) -> bool:
    """Whether the same request may work a moment later."""
    status, kind = _status(error), type(error).__name__
    return status in (408, 429) or status >= 500 or "Timeout" in kind or "Connect" in kind


def explain(error: Exception, model: object) -> ModelError:
    name = getattr(model, "model_name", None) or getattr(model, "model", None)
    url = getattr(getattr(model, "root_client", None), "base_url", None)
    url = url or getattr(model, "base_url", None) or getattr(model, "anthropic_api_url", "")
    address = urlsplit(str(url)).netloc.rpartition("@")[2]
    server = f"server at {address}" if address else "model's server"
    key_variable = getattr(model, "key_variable", "") or "the provider's API key"
    url_variable = getattr(model, "url_variable", "") or "the provider's address"
    status, kind = _status(error), type(error).__name__
    body = getattr(error, "body", None)
    body = body.get("error", body) if isinstance(body, dict) else None
    detail = str(body.get("message", body) if isinstance(body, dict) else error) or kind

    # The server's own words often quote part of the key. Gemini answers a wrong one with 400.
    if status in (401, 403) or (status == 400 and re.search(r"API.key", detail, re.IGNORECASE)):
        text = f"The {server} refused the API key (HTTP {status}). Check {key_variable}."
        if "DASHSCOPE" in key_variable:
            text += f" A key works in one region: set {url_variable} to that region's address."
    elif "Timeout" in kind:
        text = f"The {server} timed out. Try again, or raise SANDCELL_MODEL_TIMEOUT (seconds)."
    elif "Connect" in kind:
        text = f"Cannot connect to the {server}. Start it, or check --base-url and {url_variable}."
    elif overflows_context(error):
        text = "The request is too long for the model's context. Shorten it, or share long text as a file."
    elif status == 404 or (status == 400 and re.search(r"model.*(not.(exist|found)|invalid)", detail, re.I)):
        remedy = ", and the base URL, which often ends in /v1"
        if url_variable == "OLLAMA_HOST" or address.endswith(":11434"):
            remedy = f", or run `ollama pull {name}`"
        text = (
            f"The {server} does not know the model {name!r}. Check --model or OPENAI_MODEL_NAME{remedy}. "
            f"It said: {detail}"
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
