"""Classifies a model's failures, and words each as one line with the remedy."""

import re
import traceback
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
_QUOTED_OF_A_KEY = 8  # the start by which a server's partial quotation of a key is found
_ONLY_FOR_NOW = re.compile(r"temporar|try again|retry|暂时|稍后", re.IGNORECASE)
_TOO_LONG = re.compile(
    r"context.(length|size|window)|(prompt|input|message|request|content'?: string) (is )?too (long|large)"
    r"|range of input length|maximum (prompt length|number of tokens)",
    re.IGNORECASE,
)
_RATE_LIMIT = re.compile(r"rate.?limit|quota|per min", re.IGNORECASE)
_NOT_OF_THE_MESSAGES = re.compile(
    r"rate.?limit|too many requests|quota|API.key|(credit|insufficient).balance|billing|arrearage"
    r"|temporarily|overloaded",
    re.IGNORECASE,
)
# The functions in which LangChain's packages for providers do so.
_WRITES_A_REQUEST = re.compile("get_request_payload|prepare_request|chat_params|create_message_dicts")
_REASONING = re.compile(
    r"thinking|thought|reasoning|signature|(encrypted|extra).content|(call|tool.use).{0,6}id\b", re.IGNORECASE
)
_PICTURES = re.compile(r"image|\bvision|multi.?modal|\b(png|jpe?g)\b|图片|图像", re.IGNORECASE)
_FILTER = re.compile(
    r"content.?(filter|policy|management)|moderation|flagged|inappropriate|data.?inspection|exists risk|敏感",
    re.IGNORECASE,
)


class ModelError(Exception):
    """The model cannot be loaded or did not reply. The message is one line and holds no key."""


def _status(error: BaseException | None) -> int:
    """Returns the HTTP status, or 0. Google's package has it in `code`, and often only on the cause."""
    while error:
        # A gateway may send its error with a status of 200, and LangChain raises that body as it is.
        body = next((each for each in error.args if isinstance(each, dict)), {})
        for value in (getattr(error, "status_code", None), getattr(error, "code", None), body.get("code")):
            if isinstance(value, int) and value >= 400:
                return value
        error = error.__cause__
    return 0


def rejects_tools(error: Exception) -> bool:
    """Says whether the model, or its server, has said that it cannot take `tools`."""
    if isinstance(error, NotImplementedError):  # LangChain's default bind_tools
        return True
    said = str(error)
    is_definite = _status(error) in (400, 404, 422, 500, 501)  # llama.cpp refuses with 500
    return is_definite and bool(_NO_TOOLS.search(said)) and not _ONLY_FOR_NOW.search(said)


def overflows_context(error: Exception) -> bool:
    """Says whether the request is too long. A limit on tokens a minute may use the same words, and passes."""
    status = _status(error)
    said = str(error)
    if status == 413:
        return True
    if status not in (0, 400, 422, 500, 502) or (status != 400 and _RATE_LIMIT.search(said)):
        return False
    return "ContextOverflow" in type(error).__name__ or bool(_TOO_LONG.search(said))


def is_refusal(error: Exception) -> bool:
    """Says whether the server will not take something that the request holds, other than its length."""
    if overflows_context(error):
        return False
    if _status(error) in (400, 422, 451) or _cannot_be_written(error):
        return _is_filtered(error) or not _NOT_OF_THE_MESSAGES.search(str(error))
    return _is_filtered(error)


def refuses_reasoning(error: Exception) -> bool:
    """Says whether the cause may be an earlier reply's reasoning, or another field of its provider's."""
    if overflows_context(error):
        return False
    is_named = _status(error) in (400, 404, 422) and bool(_REASONING.search(str(error)))
    return is_named or _cannot_be_written(error)


def refuses_pictures(error: Exception) -> bool:
    """Says whether the cause may be a picture. OpenRouter answers 404, and Ollama and llama.cpp 500."""
    status = _status(error)
    is_named = status in (400, 404, 415, 422, 500) and bool(_PICTURES.search(str(error)))
    return status == 413 or (is_named and not overflows_context(error))


def _is_filtered(error: Exception) -> bool:
    if isinstance(error, TypeError | LookupError):  # of a garbled reply, whose fields include "moderation"
        return False
    return _status(error) in (0, 400, 403, 422, 451, 500) and bool(_FILTER.search(str(error)))


def _cannot_be_written(error: Exception) -> bool:
    """Says whether the provider's package met a message that it cannot put in its format.

    A garbled reply raises the same types, so only the place tells them apart.
    """
    places = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, UnicodeEncodeError) or any(map(_WRITES_A_REQUEST.search, places))


def is_transient(error: Exception) -> bool:
    """Says whether the same request may work a moment later."""
    status = _status(error)
    kind = type(error).__name__
    return status in (408, 429) or status >= 500 or "Timeout" in kind or "Connect" in kind


def explain(error: Exception, model: object) -> ModelError:
    name = getattr(model, "model_name", None) or getattr(model, "model", None)
    url = getattr(getattr(model, "root_client", None), "base_url", None)
    url = url or getattr(model, "base_url", None) or getattr(model, "anthropic_api_url", "")
    address = urlsplit(str(url)).netloc.rpartition("@")[2]
    server = f"server at {address}" if address else "model's server"
    key_variable = getattr(model, "key_variable", "") or "the provider's API key"
    url_variable = getattr(model, "url_variable", "") or "the provider's address"
    status = _status(error)
    kind = type(error).__name__
    body = getattr(error, "body", None)
    body = body.get("error", body) if isinstance(body, dict) else None
    detail = str(body.get("message", body) if isinstance(body, dict) else error) or kind
    if isinstance(body, dict) and isinstance(code := body.get("code"), str) and code not in detail:
        detail = f"{code}: {detail}"

    # The server's own words often quote part of the key. Gemini answers a wrong one with 400.
    if status == 401 or (status == 400 and re.search(r"API.key", detail, re.IGNORECASE)):
        text = f"The {server} refused the API key (HTTP {status}). Check {key_variable}."
        if "DASHSCOPE" in key_variable:
            text += f" A key works in one region: set {url_variable} to that region's address."
    elif _is_filtered(error):
        text = f"A content filter of the {server} refused the request. Ask in other words. It said: {detail}"
    elif status == 403:
        text = (
            f"The {server} denied access (HTTP 403). Check the quota, region and rights of the account "
            f"behind {key_variable}. It said: {detail}"
        )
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
            if len(secret) > _QUOTED_OF_A_KEY:
                text = re.sub(rf"{re.escape(secret[:_QUOTED_OF_A_KEY])}\S*", "***", text)
    return ModelError(printable(" ".join(text.split()))[:600])
