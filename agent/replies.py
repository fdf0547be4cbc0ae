"""Reads a model's text: is it a tool call, an answer, or something to correct?

The text is read from the start, and the first thing that it asks for decides. What follows a call was
written without the call's result, so it is dropped; what follows "Final Answer:" is never run.
"""

import ast
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Tools = Mapping[str, Sequence[str]]  # each tool's name, and the names of its arguments

CUT_OFF = "Your reply was cut off, so nothing ran. Send a shorter one; split long code into steps."
BAD_JSON = "The arguments were not valid JSON, so nothing ran. Send the call again, with a JSON object."
EMPTY = "Your reply was empty. Call a tool, or give the final answer."


@dataclass(frozen=True)
class Reading:
    """A call if it has a `tool`, a bad reply if it has a `problem`, and otherwise the answer."""

    text: str
    tool: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str = ""


def _label(words: str) -> str:
    return rf"^[ \t>#*]*(?:{words})[ \t\d*]*[:：](?:\*\*)?[ \t]*"


_FLAGS = re.IGNORECASE | re.MULTILINE
_FINAL = _label("final[ _]answer|最终答案|最終答案") + r"|\bFinal Answer[:：]"
_THOUGHT = re.compile(_label("thought|思考"), _FLAGS)
_INPUT = re.compile(r"\s*" + _label("action[ _]?input|行动输入|动作输入").removeprefix("^"), _FLAGS)
# Case matters here: `observation: int = 3` is code.
_AFTER_INPUT = re.compile(_label("Observation|Thought|Final Answer|Action|观察|最终答案"), re.MULTILINE)
_FENCE = re.compile(r"(?P<ticks>`{3,}|~{3,})[ \t]*(?:(?P<language>[\w+-]*)[^\n`]{0,40}\n)?")
_MARKER = re.compile(
    rf"(?P<think><think(?:ing)?>)|(?P<final>{_FINAL})|(?P<action>{_label('action|行动|动作')})"
    r"|(?P<tag><tool_call>|<function_call>|\[TOOL_CALLS\]|<\|python_tag\|>|(?=<function=))"
    r"|(?P<fence>`{3,}(?=[^`\n]*$)|^[ \t]*~{3,})|(?P<json>^[ \t]*(?=\[?\s*\{\s*[\"']))",
    _FLAGS,
)
_ALIASES = {
    **dict.fromkeys(["py", "python3", "ipython", "python_repl", "python_repl_ast", "tool_code"], "python"),
    **dict.fromkeys(["bash", "sh", "shell", "zsh"], "terminal"),
}
_NAME_KEYS = ("action", "name", "tool", "tool_name")
_ARGUMENT_KEYS = ("action_input", "arguments", "args", "parameters", "tool_input", "input")


def read_reply(reply: str, tools: Tools, *, cut_off: bool = False, fences: bool = True) -> Reading:
    """`cut_off`: the reply hit the token limit. `fences`: a bare code block is a call, not an example."""
    text = without_reasoning(reply.replace("\r\n", "\n"))
    position = 0
    while marker := _MARKER.search(text, position):
        prose, rest = _THOUGHT.sub("", text[: marker.start()]).strip(), text[marker.end() :]
        position = marker.end() + (not marker[0])
        found = None
        match marker.lastgroup:
            case "think":
                text, position = text[: marker.start()] + _after_reasoning(rest), marker.start()
            case "final":
                return Reading(rest.strip() or prose, problem="" if rest.strip() or prose else EMPTY)
            case "action":
                found = _action(rest, tools, cut_off)
            case "tag":
                found = _tagged(rest, tools) or Reading("", problem=CUT_OFF if cut_off else BAD_JSON)
            case "json":
                found = _blob(rest, tools, cut_off)
            case "fence":
                language, body, length = _fenced(text[marker.start() :].lstrip())
                position = marker.start() + length if length else len(text)
                if language in ("", "json", "tool_call"):
                    found = _blob(body, tools, cut_off)
                elif fences and (tool := tool_named(language, tools)) in tools and body.strip():
                    found = _call(tool, body, tools) if length else Reading("", problem=CUT_OFF)
        if found and found.problem:
            return Reading(text.strip(), problem=found.problem)
        if found:
            return Reading(prose, found.tool, found.arguments) if found.tool else found
    answer = _THOUGHT.sub("", text).strip()
    return Reading(answer, problem="" if answer else CUT_OFF if cut_off else EMPTY)


def prose_so_far(reply: str) -> str:
    """The part of an unfinished reply that is sure to be for the user's eyes."""
    text = without_reasoning(reply)
    if marker := _MARKER.search(text):
        before = _THOUGHT.sub("", text[: marker.start()])
        return (before + text[marker.end() :].lstrip() if marker.lastgroup == "final" else before).lstrip()
    # The last line waits while it may still turn into a marker.
    done, newline, line = text.rpartition("\n")
    start = line.lstrip(" \t>#*").rstrip(" *").lower()
    labels = (
        "thought",
        "action",
        "final answer",
        "思考",
        "行动",
        "动作",
        "最终答案",
        "最終答案",
        "[tool_calls]",
    )
    if start[:1] in "{~" or any(label.startswith(start) for label in labels):
        line = ""
    line = re.sub(r"(`+|<[\w|=]*|\bFinal ?\w*)$", "", line)
    return _THOUGHT.sub("", done + newline + line).lstrip()


def without_reasoning(text: str) -> str:
    if opening := re.match(r"\s*<think(?:ing)?>", text):
        return _after_reasoning(text[opening.end() :])
    # Some chat templates write the opening tag themselves.
    closing = re.search(r"^</think>|</think>$", text, re.MULTILINE)
    return text[closing.end() :] if closing and "<think>" not in text[: closing.start()] else text


def tool_named(written: str, tools: Tools) -> str:
    """The tool that a decorated name stands for. A misspelling is left as it is: nothing runs on a guess."""
    name = written.strip(" \t[]()`'\"*<>.。").removeprefix("functions.")
    known = {tool.lower(): tool for tool in tools}
    return (
        name if name in tools else known.get(name.lower()) or known.get(_ALIASES.get(name.lower(), ""), name)
    )


def _after_reasoning(text: str) -> str:
    return "".join(re.split(r"</think(?:ing)?>", text, maxsplit=1)[1:])


def _fenced(text: str) -> tuple[str, str, int]:
    """The language, body and length of the block that `text` starts with; length 0 if it never ends."""
    opening = _FENCE.match(text)
    assert opening
    language, rest = (opening["language"] or "").lower(), text[opening.end() :]
    ticks = opening["ticks"]
    closings = list(re.finditer(rf"^[ \t]*{ticks}+(?![\w`])|{ticks}+[ \t]*$", rest, re.MULTILINE))
    if not closings:
        return language, rest, 0
    # A fence inside a triple-quoted string does not end the code.
    outside = (c for c in closings if not any(rest.count(q, 0, c.start()) % 2 for q in ('"""', "'''")))
    closing = next(outside, closings[0])
    return (
        language,
        textwrap.dedent(rest[: closing.start()]).strip("\n").rstrip(),
        opening.end() + closing.end(),
    )


def _action(text: str, tools: Tools, cut_off: bool) -> Reading | None:
    """ReAct: `text` follows "Action:"."""
    if text.lstrip().startswith(("{", "```", "~~~")):
        return _blob(text.lstrip(), tools, cut_off)  # a fenced blob is the next marker
    line = text.lstrip().partition("\n")[0]
    label = _INPUT.search(text)
    if label and text[: label.start()].strip().count("\n"):
        label = None
    name = tool_named(text[: label.start()].strip().rstrip(",") if label else line, tools)
    rest = text[label.end() :] if label else text.lstrip()[len(line) :]
    if name.lower().replace("_", " ") == "final answer":
        return Reading(rest.strip()) if rest.strip() else None
    if name.lower() in ("", "none", "n/a", "无"):
        return None
    if not label and name not in tools:
        if tool_named(line.partition("(")[0], tools) in tools:
            return Reading(
                "", problem="Nothing ran. Write `Action: NAME`, then `Action Input: ...` on a new line."
            )
        return None  # prose, such as "Action: restart the server"
    if _FENCE.match(rest.lstrip()):
        _, body, length = _fenced(rest.lstrip())
        return _call(name, body, tools) if length else Reading("", problem=CUT_OFF)
    body, *after = _AFTER_INPUT.split(rest, maxsplit=1)
    if cut_off and not after:
        return Reading("", problem=CUT_OFF)
    body = textwrap.dedent(body).strip()
    if quoted := re.fullmatch(r"`([^`]+)`", body):
        return _call(name, quoted[1], tools)
    if re.fullmatch(r'"(?:[^"\\]|\\.)*"|\'[^\']*\'', body):  # the whole input is one quoted string
        body = decoded if isinstance(decoded := _decode(body), str) else body[1:-1]
    return _call(name, body, tools)


def _tagged(text: str, tools: Tools) -> Reading | None:
    text = text.partition("</tool_call>")[0].strip()
    if function := re.match(r"<function=([^>]+)>(.*?)</function>", text, re.DOTALL):
        pairs = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", function[2], re.DOTALL)
        return _call(function[1], dict(pairs) or function[2].strip(), tools)
    return _blob(_fenced(text)[1] if _FENCE.match(text) else text, tools, False, certain=True)


def _blob(text: str, tools: Tools, cut_off: bool, certain: bool = False) -> Reading | None:
    """A call written as JSON. Other JSON is data, and may well be the answer."""
    value = _decode(text.strip())
    if value is None:
        meant = re.match(r"""[\s\[{]*["'](?:action|name|tool)["']\s*:\s*["']([^"']+)""", text)
        if meant and tool_named(meant[1], tools) in tools:
            return Reading("", problem=CUT_OFF if cut_off else BAD_JSON)
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict):
        return None
    name = next((value[key] for key in _NAME_KEYS if isinstance(value.get(key), str)), "")
    key = next((key for key in _ARGUMENT_KEYS if key in value), "")
    if name.lower().replace("_", " ") == "final answer" and key:
        answer = value[key]
        return Reading(answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False))
    known = tool_named(name, tools) in tools
    if name and (certain or key in ("action_input", "arguments") or (key and known)):
        return _call(name, value.get(key, {}), tools)
    return None


def _call(name: str, given: Any, tools: Tools) -> Reading:
    tool = tool_named(name, tools)
    parameters = tools.get(tool, ["input"])
    if isinstance(given, str) and given.startswith("{"):
        decoded = _decode(given)
        if isinstance(decoded, dict) and (len(parameters) != 1 or parameters[0] in decoded):
            given = decoded
    if isinstance(given, dict):
        if len(given) == len(parameters) == 1:  # there is no doubt which argument is meant
            given = {parameters[0]: next(iter(given.values()))}
        return Reading("", tool, {str(key): value for key, value in given.items()})
    return Reading("", tool, {parameters[0]: given} if parameters and given not in ("", None) else {})


def _decode(text: str) -> Any:
    """The JSON value that `text` starts with, or the Python literal that it is, or None."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text)[0]
    except (ValueError, RecursionError):
        try:
            return json.loads(json.dumps(ast.literal_eval(text)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
