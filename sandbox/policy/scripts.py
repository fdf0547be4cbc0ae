"""Reads sed and awk programs just far enough to know that they only print."""

import re

from .words import Refusal, show

# Groups here are atomic, (?>(?:...)*), because Python before 3.11.5 gets the possessive form wrong.
_BRACKET = r"\[\^?+\]?+(?>(?:\[:[a-z]+:\]|\[(?![:.=])|[^\[\]\n])*)\]"


def _sed_regex(delimiter: str) -> str:
    """Reads a pattern up to and including the delimiter, which is plain text inside brackets."""
    return rf"(?>(?:(?!{delimiter})(?:\\.|{_BRACKET}|[^\\\[\n]))*){delimiter}"


_DELIMITER = r"[^\w\s\\\[\]\x80-\U0010ffff]|_"
_SED_MATCH = rf"(?:/{_sed_regex('/')}|\\(?P<d>{_DELIMITER}){_sed_regex('(?P=d)')})[IM]*"
_SED_ADDRESS = re.compile(rf"(?:[0-9]+(?:~[0-9]+)?|[+~][0-9]+|\$|{_SED_MATCH})[ \t]*", re.DOTALL)
_SED_REST = r"(?>(?:(?!(?P=d))(?:\\.|[^\\\n]))*)(?P=d)"
_SED_END = r"[ \t]*(?=[;\n}#]|\Z)"
_SED_PRINTS = re.compile(
    rf"""\{{ | \#[^\n]* | [rR][^\n]* | [aic](?>(?:[^\\\n]|\\.)*)
       | [=dDFgGhHnNpPxz}}]{_SED_END} | [lqQ][ \t]*[0-9]*{_SED_END}
       | [:btT][ \t]*[\w.-]*+[ \t]*(?=[;\n}}]|\Z)""",
    re.VERBOSE | re.DOTALL,
)
_SED_SUBSTITUTE = re.compile(
    rf"s(?P<d>{_DELIMITER}){_sed_regex('(?P=d)')}{_SED_REST}[0-9gpiImM \t]*", re.DOTALL
)
_SED_TRANSLATE = re.compile(rf"y(?P<d>{_DELIMITER}){_SED_REST}{_SED_REST}{_SED_END}", re.DOTALL)


def check_sed(script: str, writes: bool) -> None:
    at = 0

    def skip(pattern: str | re.Pattern[str]) -> bool:
        nonlocal at
        found = re.compile(pattern).match(script, at)
        at = found.end() if found else at
        return bool(found)

    while skip(r"[ \t\n;]*") and at < len(script):
        start = at
        if skip(_SED_ADDRESS) and skip(r",[ \t]*"):
            skip(_SED_ADDRESS)
        skip(r"![ \t]*")
        if skip(_SED_PRINTS) or skip(_SED_TRANSLATE) or (skip(_SED_SUBSTITUTE) and skip(_SED_END)):
            continue
        if skip(r"[wW][^\n]*" if writes else r"w[ \t]*/dev/std(out|err)(?=\n|\Z)"):
            continue
        letter = script[at : at + 1]
        fault = {"e": "runs a command", "w": "writes a file", "W": "writes a file"}.get(letter)
        if fault:
            raise Refusal(
                f"`{letter}` in the `sed` script {show(script[start:])} {fault}. Print with p instead."
            )
        raise Refusal(
            f"The `sed` script is not understood at {show(script[start:])}. "
            "Scripts such as '2,5p', '/x/d' and 's/old/new/g' work."
        )


_AWK_TOKEN = re.compile(
    r"""(?P<space>[ \t]+|\\\n|\#[^\n]*)
      | "(?>(?:[^"\\\n]|\\.)*)"
      | (?:[0-9]+\.?[0-9]*|\.[0-9]+)(?>(?:[eE][-+]?[0-9]+)?)(?![\w.])
      | [A-Za-z_]\w* | \|\| | \+\+ | -- | >[>=]? | [-+*/%^!<=~?:,;&|$(){}\[\]\n@]""",
    re.VERBOSE | re.ASCII,
)
# Awks disagree on whether a slash inside brackets ends a regular expression, so none is matched here.
_AWK_REGEX = re.compile(r"/(?>(?:\\.|\[\^?+\]?+(?>(?:\[:[a-z]+:\]|\\[^\n\[]|[^\\\[\]/\n])*)\]|[^\\\[/\n])*)/")
_AWK_STANDARD_STREAM = re.compile(r'[ \t]*"/dev/(stdout|stderr|null)"[ \t]*([;}\n]|\Z)')
_AWK_BEFORE_REGEX = {"print", "printf", "return", "else", "do", "exit"}
_AWK_BEFORE_EITHER = {"++", "--", "length", "getline", "case", "in", "$", "condition)"}
_AWK_FAULTS = {
    "system": "runs a command",
    "|": "runs a command",
    "@": "loads or calls other code",
    ">": "writes a file (to compare in a print, use parentheses)",
}


def check_awk(program: str, writes: bool) -> None:
    def refuse(fault: str, advice: str = "Print the result, and pipe it on.") -> None:
        if fault != ">" or not writes:
            raise Refusal(f"`{fault}` in the `awk` program {_AWK_FAULTS[fault]}. {advice}")

    at = 0
    previous = ";"
    parentheses: list[str] = []  # for each open one, the token before it
    print_depth = None  # of parentheses, while inside a print statement
    while at < len(program):
        ends_value = (previous[-1].isalnum() or previous[-1] in '_.")]') and previous not in _AWK_BEFORE_REGEX
        found = _AWK_TOKEN.match(program, at)
        if program[at] == "/":
            if previous in _AWK_BEFORE_EITHER or (ends_value and program.startswith("/=", at)):
                found = None
            elif not ends_value:
                found = _AWK_REGEX.match(program, at)
        if not found:
            # Awks may read the rest in different ways, so it must be harmless even if all of it is code.
            rest = program[at:].replace("\\\n", "").replace("||", "").replace(">=", "")
            printing = rest if print_depth is None else f"print{rest}"
            for fault in _AWK_FAULTS:
                if fault in (printing.partition("print")[2] if fault == ">" else rest):
                    refuse(fault, f"If it is plain text, write {show(program[at : at + 12])} more simply.")
            return
        at = found.end()
        token = found[0]
        if found.lastgroup == "space":
            continue
        if token in ("system", "|", "@"):
            refuse(token)
        elif token in (">", ">>"):
            if print_depth == len(parentheses) and not _AWK_STANDARD_STREAM.match(program, at):
                refuse(">")
        elif token in ("print", "printf"):
            print_depth = len(parentheses)
        elif token in (";", "}") or (token == "\n" and ends_value and print_depth == len(parentheses)):
            print_depth = None
        elif token == "(":
            parentheses.append(previous)
        elif token == ")" and parentheses and parentheses.pop() in ("if", "while", "for", "switch"):
            token = "condition)"
        previous = '""' if token[0] == "/" and len(token) > 1 else token
