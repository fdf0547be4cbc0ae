"""Reads a model's text: is it a tool call, an answer, or something to correct?

The text is read from the start, and the first thing that it asks for decides. What follows a call was
written without the call's result, so it is dropped; what follows "Final Answer:" is never run.
"""

import json
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..prompting.messages import EMPTY_REPLY
from . import dialects
from .dialects import Tools, decode, is_final, tool_named

CUT_OFF = "Your reply was cut off, so nothing ran. Send a shorter one; split long code into steps."
BAD_JSON = "The arguments were not valid JSON, so nothing ran. Send the call again, with a JSON object."
UNREADABLE = "Your call could not be read, so nothing ran. Send it again, whole, in the form you were shown."
EMPTY = "Your reply was empty. Call a tool, or give the final answer."


@dataclass(frozen=True)
class Reading:
    """A call if it has a `tool`, a bad reply if it has a `problem`, and otherwise the answer."""

    text: str
    tool: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str = ""


# Every label, in lower case. A space may also be an underscore, or missing.
_LABELS = {
    "thought": ("thought", "思考"),
    "action": ("action", "行动", "动作"),
    "everyday action": ("操作", "工具"),  # as in "工具：Python", so only with its input on the next line
    "input": ("action input", "行动输入", "动作输入", "操作输入", "工具输入"),
    "observation": ("observation", "观察", "观察结果"),
    "final": (
        "final answer",
        *(f"最{end}{answer}" for end in "终終" for answer in ("答案", "回答", "回复", "回覆")),
    ),
}


def _words(*kinds: str, spelt: Callable[[str], str] = str) -> str:
    return "|".join(spelt(word).replace(" ", "[ _]?") for kind in kinds for word in _LABELS[kind])


def _label(words: str) -> str:
    return rf"^[ \t>#*]*(?:{words})[ \t\d*]*[:：](?:\*\*)?[ \t]*"


_FLAGS = re.IGNORECASE | re.MULTILINE
_FINAL = _label(_words("final")) + rf"|^[ \t>#*]*(?:{_words('final')})[ \t*]*$|\bFinal Answer[:：]"
_ACTION = rf"{_words('action')}|(?:{_words('everyday action')})(?=.*\n.{{2,6}}输入)"
_THOUGHT = re.compile(_label(_words("thought")), _FLAGS)
_INPUT = re.compile(r"\s*" + _label(_words("input")).removeprefix("^"), _FLAGS)
_END_OF_TURN = r"<(?:\|(?:im_end|eot_id|endoftext|end|return)\||turn\||end_of_turn)>\s*\Z"
# Case matters here: `observation: int = 3` is code. A server may leave the start of its stop text behind.
_AFTER_INPUT = re.compile(
    _label(_words("observation", "thought", "action", spelt=str.title) + f"|(?i:{_words('final')})")
    + r"|^Observ(?:ation)?\s*\Z",
    re.MULTILINE,
)
_LINE_OPENERS = (
    *(word for words in _LABELS.values() for word in words),
    *("[tool_calls]", "[tool_request]", "call:", "to=", "analysis", "commentary to="),
)
_THINK = r"<think(?:ing)?>|<\|channel>(?:thought)?|◁think▷"
_THOUGHT_END = r"</think(?:ing)?>|<channel\|>|◁/think▷"
_FENCE = re.compile(
    r"(?P<ticks>`{3,}|~{3,})[ \t]*(?:(?P<language>[\w+-]*)[^\n`]{0,40}\n|(?P<inline>python|bash) )?"
)
_PLAIN_OBJECT = re.compile(r"\s*(?:<code>|[`~]{3,}(?:json)?)?\s*\{", _FLAGS)
_ENDS_IN_ACTION = re.compile(_label(_ACTION) + r"\s*\Z", _FLAGS)
_MARKER = re.compile(
    rf"(?P<think>{_THINK})|(?P<header>{dialects.HEADER})|(?P<final>{_FINAL})|(?P<action>{_label(_ACTION)})"
    rf"|(?P<tag>{dialects.OPENING})|(?P<python>\A\s*(?=\[?\w+\(\w+=))"
    r"|(?P<fence>`{3,}(?=[^`\n]*$)|^[ \t]*(?:~{3,}|```(?=(?:python|bash) )))"
    r"""|(?P<json>^[ \t]*(?=\[?\s*\{\s*["'])"""
    r"""|(?:(?<=[:：])|<code>)[ \t]*(?=\{\s*["'](?:action|name|tool)["']))""",
    _FLAGS,
)


def read_reply(
    reply: str,
    tools: Tools,
    *,
    cut_off: bool = False,
    fences: bool = True,
    quotable: Sequence[tuple[str, dict[str, Any]]] = (),
) -> Reading:
    """Reads a reply as a call, an answer or a problem.

    `cut_off` says that it hit the token limit. With `fences`, a bare code block is a call and not an example.
    `quotable` has tools with their arguments. Plain JSON for one of those, after some words, only quotes it.
    """
    text = without_reasoning(re.sub(_END_OF_TURN, "", reply.replace("\r\n", "\n")))
    position = 0
    while marker := _MARKER.search(text, position):
        prose = _THOUGHT.sub("", text[: marker.start()]).strip()
        rest = text[marker.end() :]
        position = marker.end() if marker[0] else marker.end() + 1  # or an empty match would be found again
        found = None
        match marker.lastgroup:
            case "think":
                text = text[: marker.start()] + _after_reasoning(rest)
                position = marker.start()
            case "header":
                message = dialects.harmony_message(rest)
                if not message or message.recipient:
                    found = _sent_to_tool(message, tools, cut_off) or _unreadable(rest, tools, cut_off)
                elif message.channel == "final":  # a block among words for the user is an illustration
                    is_block = message.body.strip().startswith("```") and message.body.strip().endswith("```")
                    return read_reply(message.body, tools, cut_off=cut_off, fences=fences and is_block)
                else:
                    text = text[: marker.start()] + _after_message(message)
                    position = marker.start()
            case "final":
                return _answer(rest.strip() or prose, if_empty=EMPTY)
            case "action":
                found = _action(rest, tools, cut_off)
            case "tag":
                written = dialects.after_opening(rest, tools)
                found = _call(*written, tools) if written else _unreadable(rest, tools, cut_off)
            case "python":
                found = _call(*written, tools) if (written := dialects.as_python(rest, tools)) else None
            case "json":
                found = _blob(rest, tools, cut_off)
            case "fence":
                language, body, length = _fenced(text[marker.start() :].lstrip())
                position = marker.start() + length if length else len(text)
                if language in ("", "json", "tool_call"):
                    found = _blob(body, tools, cut_off)
                elif fences and (tool := tool_named(language, tools)) in tools and body.strip():
                    found = _call(tool, body, tools) if length else Reading("", problem=CUT_OFF)
        if found and prose and _is_a_quotation(found, marker, quotable):
            continue
        if found and found.problem:
            return Reading(text.strip(), problem=found.problem)
        if found:
            return Reading(prose, found.tool, found.arguments) if found.tool else found
    return _answer(_THOUGHT.sub("", text).strip(), if_empty=CUT_OFF if cut_off else EMPTY)


def _answer(text: str, if_empty: str) -> Reading:
    is_empty = text in ("", EMPTY_REPLY)  # a small model copies what it seems to have said before
    return Reading("", problem=if_empty) if is_empty else Reading(text)


def _is_a_quotation(
    call: Reading, marker: re.Match[str], quotable: Sequence[tuple[str, dict[str, Any]]]
) -> bool:
    """Says whether the call at the marker was made before, and is one JSON object with no sign of a call."""
    before, after = marker.string[: marker.start()], marker.string[marker.start() :]
    if not _PLAIN_OBJECT.match(after) or _ENDS_IN_ACTION.search(before):
        return False
    written = _stripped(call.arguments)
    return any(tool == call.tool and _stripped(arguments) == written for tool, arguments in quotable)


def _stripped(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value.strip() if isinstance(value, str) else value for key, value in arguments.items()}


def prose_so_far(reply: str) -> str:
    """Returns the part of an unfinished reply that is sure to be for the user's eyes."""
    text = without_reasoning(re.sub(_END_OF_TURN, "", reply))
    while marker := _MARKER.search(text):
        before = text[: marker.start()]
        rest = text[marker.end() :]
        message = dialects.harmony_message(rest) if marker.lastgroup == "header" else None
        if marker.lastgroup == "think":
            text = before + _after_reasoning(rest)
        elif message and not message.recipient:
            text = before + _after_message(message)
        else:
            answer = re.sub(r"<[\w|]*\Z", "", rest.lstrip()) if marker.lastgroup == "final" else ""
            return (_THOUGHT.sub("", before) + answer).lstrip()
    # The last line waits while it may still turn into a marker.
    done, newline, line = text.rpartition("\n")
    start = line.lstrip(" \t>#*").rstrip(" *").lower()
    is_opener = any(label.startswith(start) for label in _LINE_OPENERS)
    if start[:1] in "{~✿" or is_opener or re.fullmatch(r"(call:|to=)[\w.-]* ?<?", start):
        line = ""
    line = re.sub(r"""<code>[ \t]*(\{\s*["']?\w*)?$""", "", line)
    line = re.sub(
        r"(`+|<\|start\|>\w*|[<◁][\w|｜▁=:/]*(?: \w*(?:=[^>]*)?)?|\[[A-Z_]*|\{\"?\w*|\bFinal ?\w*)$", "", line
    )
    return _THOUGHT.sub("", done + newline + line).lstrip()


def without_reasoning(text: str) -> str:
    if opening := re.match(rf"\s*(?:{_THINK})", text):
        return _after_reasoning(text[opening.end() :])
    # Some chat templates write the opening tag themselves.
    closing = re.search(r"^</think>|</think>$|^<channel\|>", text, re.MULTILINE)
    return text[closing.end() :] if closing and not re.search(_THINK, text[: closing.start()]) else text


def _after_reasoning(text: str) -> str:
    return "".join(re.split(_THOUGHT_END, text, maxsplit=1)[1:])


def _after_message(message: dialects.HarmonyMessage) -> str:
    """Returns the text to go on reading after a Harmony message that is no call."""
    if message.channel == "analysis":
        return message.rest
    return message.body + ("\n" if message.ended else "") + message.rest


def _sent_to_tool(message: dialects.HarmonyMessage | None, tools: Tools, cut_off: bool) -> Reading | None:
    """Reads a Harmony call. Its body is JSON, or for the model's built-in Python the code itself."""
    if not message or not (body := message.body.strip()):
        return None
    if body.startswith("{"):
        return None if (given := decode(body)) is None else _call(message.recipient, given, tools)
    return None if cut_off and not message.ended else _call(message.recipient, body, tools)


def _unreadable(markup: str, tools: Tools, cut_off: bool) -> Reading:
    problem = CUT_OFF if cut_off else BAD_JSON if markup.lstrip().startswith("{") else UNREADABLE
    meant = [tool for word in re.findall(r"[\w-]+", markup) if (tool := tool_named(word, tools)) in tools]
    which = f"Did you mean {meant[0]}?" if meant else f"The tools are: {', '.join(tools)}."
    return Reading("", problem=f"{problem} {which}")


def _fenced(text: str) -> tuple[str, str, int]:
    """The language, body and length of the block that `text` starts with; length 0 if it never ends."""
    opening = _FENCE.match(text)
    assert opening
    language = (opening["language"] or opening["inline"] or "").lower()
    rest = text[opening.end() :]
    ticks = opening["ticks"]
    closings = list(re.finditer(rf"^[ \t]*{ticks}+(?![\w`])|{ticks}+[ \t]*$", rest, re.MULTILINE))
    if not closings:
        return language, rest, 0
    closing = _first_outside_strings(closings, rest) or closings[0]
    return (
        language,
        textwrap.dedent(rest[: closing.start()]).strip("\n").rstrip(),
        opening.end() + closing.end(),
    )


def _first_outside_strings(marks: list[re.Match[str]], code: str) -> re.Match[str] | None:
    """Returns the first match outside triple-quoted strings, where none can end the code."""
    return next((m for m in marks if not any(code.count(q, 0, m.start()) % 2 for q in ('"""', "'''"))), None)


def _action(text: str, tools: Tools, cut_off: bool) -> Reading | None:
    """Reads a ReAct call from `text`, which follows "Action:"."""
    if text.lstrip().startswith(("{", "```", "~~~")):
        return _blob(text.lstrip(), tools, cut_off)  # a fenced blob is the next marker
    line = text.lstrip().partition("\n")[0]
    label = _INPUT.search(text)
    if label and text[: label.start()].strip().count("\n"):
        label = None
    name = tool_named(text[: label.start()].strip().rstrip(",") if label else line, tools)
    rest = text[label.end() :] if label else text.lstrip()[len(line) :]
    if is_final(name):
        return Reading(rest.strip()) if rest.strip() else None
    if name.lower() in ("", "none", "n/a", "无"):
        return None
    if not label and name not in tools:
        if tool_named(re.split(r"(?<=\w)[(\[]", line)[0], tools) in tools:
            return Reading(
                "", problem="Nothing ran. Write `Action: NAME`, then `Action Input: ...` on a new line."
            )
        return None  # prose, such as "Action: restart the server"
    if _FENCE.match(rest.lstrip()):
        _, body, length = _fenced(rest.lstrip())
        return _call(name, body, tools) if length else Reading("", problem=CUT_OFF)
    labels = list(_AFTER_INPUT.finditer(rest))
    after = _first_outside_strings(labels, rest)
    if cut_off and not after:
        return Reading("", problem=CUT_OFF)
    after = after or next(iter(labels), None)
    body = textwrap.dedent(rest[: after.start()] if after else rest).strip()
    if quoted := re.fullmatch(r"`([^`]+)`", body):
        return _call(name, quoted[1], tools)
    if re.fullmatch(r'"(?:[^"\\]|\\.)*"|\'[^\']*\'', body):  # the whole input is one quoted string
        body = decoded if isinstance(decoded := decode(body), str) else body[1:-1]
    return _call(name, body, tools)


def _blob(text: str, tools: Tools, cut_off: bool) -> Reading | None:
    """Reads a call that is written as JSON."""
    if (value := decode(text.strip())) is None:
        meant = re.match(r"""[\s\[{]*["'](?:action|name|tool)["']\s*:\s*["']([^"']+)""", text)
        if meant and tool_named(meant[1], tools) in tools:
            return Reading("", problem=CUT_OFF if cut_off else BAD_JSON)
    if not (written := dialects.in_json(value, tools)):
        return None
    name, given = written
    if is_final(name):
        return Reading(given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
    return _call(name, given, tools)


def _call(name: str, given: Any, tools: Tools) -> Reading:
    tool = tool_named(name, tools)
    parameters = tools.get(tool, ["input"])
    if isinstance(given, str) and given.startswith("{"):
        decoded = decode(given)
        if isinstance(decoded, dict) and (len(parameters) != 1 or parameters[0] in decoded):
            given = decoded
    if isinstance(given, dict):
        if len(given) == len(parameters) == 1:  # there is no doubt which argument is meant
            given = {parameters[0]: next(iter(given.values()))}
        return Reading("", tool, {str(key): value for key, value in given.items()})
    return Reading("", tool, {parameters[0]: given} if parameters and given not in ("", None) else {})
