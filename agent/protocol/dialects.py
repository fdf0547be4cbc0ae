"""Tool calls as each family of models writes them, when a server hands them on as text."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Tools = Mapping[str, Sequence[str]]  # each tool's name, and the names of its arguments
Written = tuple[str, Any]  # a name as the model spelt it, and the arguments as a dict or as one text


class HarmonyMessage(NamedTuple):
    channel: str
    recipient: str  # the tool, if it is a call
    body: str
    ended: bool
    rest: str


# Any tag that speaks of a call, closing ones too: what cannot be read must still not pass for an answer.
_TAG = (
    r"<(?:[/|｜\w:▁]*?(?:tool|function)[_▁-]?(?:call|use)[\w▁]*(?:[|｜]| [\w]+=[^<>\n]*)?"
    r"|\|(?:python_tag|python_start|action_start|START_ACTION|plugin|call)\|)>|\[TOOL_(?:CALLS|REQUEST)\]"
)
OPENING = rf"(?<!`)(?:{_TAG}|✿FUNCTION✿[:：]|(?=<function=|<invoke name=))|^(?=call:[\w.-]+\{{)"
# gpt-oss's Harmony format: a header, then the message. Some servers leave out its special tokens.
HEADER = (
    r"(?<!`)(?=<\|start\|>assistant|<\|channel\|>)|\A\s*(?=to=[\w.]+ ?<\|)"
    r"|\A(?=(?-i:analysis[A-Z]|commentary to=))|(?=(?-i:assistant(?:final|analysis|commentary)))"
)
_MESSAGE = re.compile(
    r"(?P<header>(?:[\w .=-]|<\|(?:start|channel|constrain)\|>)*?(?=<\|message\|>)"
    r"|(?:assistant)?(?:final|analysis|commentary)(?: to=[\w.-]+ (?:json|code)?)?)(?:<\|message\|>)?"
    r"(?P<body>.*?)(?:(?P<end><\|(?:end|call|return)\|>|(?=<\|start\|>|assistant(?:final|analysis|comm)))|\Z)",
    re.DOTALL,
)
# DeepSeek, Kimi, Mistral and Qwen-Agent: the name, a separator, then JSON.
_NAME_THEN_JSON = re.compile(
    r"(?:function<｜tool▁sep｜>)?([\w.-]+)(?::\d+)?\s*"
    r"(?:<｜tool▁sep｜>|<\|tool_call_argument_begin\|>|\[ARGS\]|✿ARGS✿[:：]|```json)?\s*(?=\{)"
)
# Gemma: JSON, but with bare keys, and with a token for a quote and no escapes between two of them.
_GEMMA_CALL = re.compile(r"call:([\w.:-]+)\s*(?=\{)")
_GEMMA_PART = re.compile(
    r"""(<\|"\|>|<escape>)(?P<text>.*?)\1|"(?:[^"\\]|\\.)*"|(?<=[{,])\s*(?P<key>[\w.-]+)\s*(?=:)""", re.DOTALL
)
# Qwen-Coder, the `invoke` family and GLM: a pattern for the call, and one for each argument.
_MARKUP = (
    (r"<function=([^>]+)>(.*?)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"),
    (r'<[｜\w]*invoke name="([^"]+)">(.*?)</[｜\w]*invoke>', r'name="([^"]+)"[^>]*>(.*?)</[｜\w]*parameter>'),
    (r"([\w.-]+)\s*(<arg_key>.*?)</tool_call>", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
)
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_WRAPPERS = ("tool_calls", "tool_call", "function_call", "function", "action")
_NAME_KEYS = ("action", "name", "tool", "tool_name")
_ARGUMENT_KEYS = ("action_input", "arguments", "args", "parameters", "tool_input", "input")
_ALIASES = {
    **dict.fromkeys(["py", "python3", "ipython", "python_repl", "python_repl_ast", "tool_code"], "python"),
    **dict.fromkeys(["bash", "sh", "shell", "zsh"], "terminal"),
}


def tool_named(written: str, tools: Tools) -> str:
    """Returns the tool that a decorated name stands for.

    A misspelling is left as it is: nothing runs on a guess.
    """
    name = written.strip(" \t[]()`'\"*<>.。").removeprefix("functions.")
    known = {tool.lower(): tool for tool in tools}
    alias = _ALIASES.get(name.lower().replace(" ", "_"), "")
    return name if name in tools else known.get(name.lower()) or known.get(alias, name)


def after_opening(text: str, tools: Tools) -> Written | None:
    """Returns the call that follows an OPENING, or None if it is not whole."""
    text = re.sub(rf"\A(?:\s*(?:{_TAG}))*", "", text, flags=re.IGNORECASE).strip()
    if named := _GEMMA_CALL.match(text):
        arguments = decode(_GEMMA_PART.sub(_in_json_quotes, text[named.end() :]))
        return None if arguments is None else (named[1].rpartition(":")[2], arguments)
    for call, argument in _MARKUP:
        if found := re.match(call, text, re.DOTALL):
            return found[1], dict(re.findall(argument, found[2], re.DOTALL)) or found[2].strip()
    if (named := _NAME_THEN_JSON.match(text)) and (arguments := decode(text[named.end() :])) is not None:
        return named[1], arguments
    body = re.sub(r"^```\w*\s*", "", text)
    value = decode(body) or decode(body.partition("</tool_call>")[0].strip(" \n`"))
    return in_json(value, tools, certain=True) or as_python(re.split(_TAG, body)[0], tools)


def _in_json_quotes(part: re.Match[str]) -> str:
    return json.dumps(part[part.lastgroup]) if part.lastgroup else part[0]


def harmony_message(text: str) -> HarmonyMessage | None:
    """Returns the message at a HEADER, or None if the header is not whole."""
    if not (found := _MESSAGE.match(text)):
        return None
    header = found["header"]
    recipient = re.search(r"to=([\w.-]+)", header)
    channel = re.search(r"final|analysis|commentary", re.sub(r"to=[\w.-]+", "", header))
    return HarmonyMessage(
        channel[0] if channel else "final",
        recipient[1] if recipient else "",
        found["body"],
        found["end"] is not None,
        text[found.end() :],
    )


def in_json(value: Any, tools: Tools, certain: bool = False) -> Written | None:
    """Reads a call from a JSON value. Returns None for JSON that is data, and may well be the answer."""
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, dict):
        return None
    if inner := next((value[key] for key in _WRAPPERS if isinstance(value.get(key), dict | list)), None):
        return in_json(inner, tools, certain)
    name = next((value[key] for key in _NAME_KEYS if isinstance(value.get(key), str)), "")
    key = next((key for key in _ARGUMENT_KEYS if key in value), "")
    parameters = tools.get(tool_named(name, tools))
    if not key and (beside := {k: value[k] for k in parameters or () if k in value and value[k] != name}):
        return name, beside
    is_call = key in ("action_input", "arguments") or (key and (parameters is not None or is_final(name)))
    return (name, value.get(key, {})) if name and (certain or is_call) else None


def as_python(text: str, tools: Tools) -> Written | None:
    """Reads a call in Llama's form, `[python(code="...")]`, if that is all of the line."""
    try:
        call = ast.parse(text.strip().partition("\n")[0].strip("[]"), mode="eval").body
        if isinstance(call, ast.Call) and not call.args and (name := ast.unparse(call.func)) in tools:
            return name, {each.arg: _as_json(ast.literal_eval(each.value)) for each in call.keywords}
    except _UNREADABLE:
        pass
    return None


def is_final(name: str) -> bool:
    return name.lower().replace("_", " ") == "final answer"


def decode(text: str) -> Any:
    """Returns the JSON value that `text` starts with, or the Python literal that it is, or None."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text)[0]
    except (ValueError, RecursionError):
        try:
            return _as_json(ast.literal_eval(text))
        except _UNREADABLE:
            return None


def _as_json(value: object) -> Any:
    return json.loads(json.dumps(value))
