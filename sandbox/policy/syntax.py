"""Shell text to commands and operators.

tree-sitter decides whether the text is valid bash, which constructs it uses and where the operators are.
It splits words differently from bash in places, so the text between operators is split here.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import tree_sitter
import tree_sitter_bash

from .words import EXPANSION, MAX_WORDS, PIECE, Refusal, Word, expansion_refusal, read_word, show

MAX_CHARS = 10_000
MAX_OPERATORS = 500  # a long chain that ends in a mistake takes tree-sitter quadratic time
MAX_DEPTH = 8  # of parentheses, and of programs that run programs

_BASH = tree_sitter.Language(tree_sitter_bash.language())
_SEPARATORS = {"|", "|&", "&&", "||", ";", "(", ")"}
_REDIRECTS = {"<", "<<<", ">", ">>", ">|", "&>", "&>>", ">&", "<&"}
_CONTAINERS = {
    *("program", "list", "pipeline", "subshell", "redirected_statement", "command", "command_name"),
    *("file_redirect", "herestring_redirect", "concatenation", "string", "translated_string"),
}
_TEXT = {"word", "number", "raw_string", "ansi_c_string", "string_content", "file_descriptor", '"', "$"}
_EXPANSIONS = {"simple_expansion", "expansion", "command_substitution", "arithmetic_expansion", "``"}
_ADVICE = {
    "&": "Run the command in the foreground.",
    "process_substitution": "Use a pipe.",
    "heredoc_redirect": "Pipe the text from printf, or use <<< 'text'.",
    "for_statement": "Use a glob, find -exec or xargs.",
    "while_statement": "Use xargs or awk.",
    "if_statement": "Use test with && and ||.",
}
# Hidden from tree-sitter, one x for each character: what it misreads, and what only matters inside a word.
# Its C scanner also indexes a table by code point, so it must see nothing but ASCII.
_MISREAD = re.compile(
    r"""\\[^'\n]#*|[^\t\n -~]|[\[\]{}=!]|\$(?![\w{(\['"@*#?$!-])|(?<=[^ \t\n|&;<>()])#""", re.ASCII
)
_TOKEN = re.compile(rf"(?:[ \t]|\\\n)+|(?P<newline>\n)|(?P<word>(?!\#)(?:{PIECE.pattern})+)", PIECE.flags)
_BEFORE_FAULT = re.compile(rf"(?:[ \t\n|&;<>]|{PIECE.pattern})*", PIECE.flags)


@dataclass
class Command:
    words: list[Word] = field(default_factory=list)
    redirects: list[tuple[str, Word]] = field(default_factory=list)  # ("2>", target)


def parse(text: str) -> list[Command | str]:
    """Commands, with the operators between them. Redirects after `)` are a Command with no words."""
    items: list[Command | str] = []
    redirect, depth, count = "", 0, 0
    for kind, source in _tokens(text):
        last = items[-1] if items else ";"
        if redirect and kind != "word":
            raise Refusal(f"{show(redirect)} needs a file name after it.")
        if kind == "newline":
            if isinstance(last, Command) or last == ")":
                items.append(";")
        elif kind == "separator":
            depth += (source == "(") - (source == ")")
            if depth > MAX_DEPTH:
                raise Refusal(f"Parentheses are nested more than {MAX_DEPTH} deep. Use fewer.")
            follows_command = isinstance(last, Command) or last == ")"
            if follows_command == (source == "(") and (last, source) != (";", ")"):
                raise _syntax_error(source)
            items.append(source)
        else:
            if not isinstance(last, Command):
                items.append(last := Command())
            if kind == "redirect":
                redirect = source
                continue
            words = read_word(source)
            count += len(words)
            if count > MAX_WORDS:
                raise Refusal(f"The command has more than {MAX_WORDS} words. Split it, or use a glob.")
            if redirect and len(words) == 1:
                last.redirects.append((redirect, words[0]))
            elif redirect or not words or items[-2:-1] == [")"]:
                raise _syntax_error(source)
            else:
                last.words += words
            redirect = ""
    if not items:
        raise Refusal("The command is empty. Give one, such as `ls`.")
    return items


def _tokens(text: str) -> Iterator[tuple[str, str]]:
    done = 0
    for start, end, kind in [*_operators(text), (len(text), len(text), "end")]:
        operator = text[start:end]
        while done < start:
            token = _TOKEN.match(text, done, start)
            if not token:  # bash would see an operator, a quote or a comment where tree-sitter saw none
                raise _syntax_error(text[done:])
            done = token.end()
            touches = token.lastgroup == "word" and done == start
            if touches and kind == "comment":
                raise _syntax_error(text[token.start() :])
            if touches and kind == "redirect" and operator[0] != "&" and re.fullmatch("[0-9]+", token[0]):
                operator = token[0] + operator
            elif token.lastgroup:
                yield token.lastgroup, token[0]
        if kind in ("separator", "redirect"):
            yield kind, operator
        done = end


def _operators(text: str) -> Iterator[tuple[int, int, str]]:
    """The operators and comments, in order. Any node that is not listed is refused."""
    if len(text) > MAX_OPERATORS and len(re.findall("[|&;()<>]", PIECE.sub("", text))) > MAX_OPERATORS:
        raise Refusal(f"The command has more than {MAX_OPERATORS} operators and parentheses. Split it up.")
    masked = _MISREAD.sub(lambda found: "x" * len(found[0]), text)
    root = tree_sitter.Parser(_BASH).parse(masked.encode() + b"\n").root_node
    pending = [root]
    while pending:
        node = pending.pop()
        kind, start, end = node.type, node.start_byte, node.end_byte
        if node.is_error or node.is_missing:
            # tree-sitter's idea of where is vague. The cause is mostly an open quote or a bare parenthesis.
            stuck = _BEFORE_FAULT.sub("", text, count=1)
            raise _syntax_error(stuck or text[start:] or text[-30:])
        if kind in _CONTAINERS:
            pending += reversed(node.children)
        elif kind in _SEPARATORS or kind in _REDIRECTS:
            yield start, end, "separator" if kind in _SEPARATORS else "redirect"
        elif kind == "comment":
            yield start, end, kind
        elif kind in _EXPANSIONS:
            whole = EXPANSION.match(text, start) if kind == "simple_expansion" else None  # ${x} was masked
            raise expansion_refusal(whole[0] if whole else text[start:end])
        elif kind not in _TEXT:
            advice = _ADVICE.get(kind, "Use simple commands joined by |, &&, || or ;.")
            raise Refusal(f"{show(text[start:end])} is shell syntax that is not allowed. {advice}")
    if root.has_error:
        raise _syntax_error(text)


def _syntax_error(near: str) -> Refusal:
    return Refusal(
        f"The shell syntax at {show(near.strip())} is not understood. Close every quote, and put "
        "characters such as ( ) ; # in quotes if they are plain text."
    )
