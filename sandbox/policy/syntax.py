"""Bash's grammar, as far as it is allowed. Reads a script and writes it anew, with every command checked.

None of the user's text reaches bash but as a quoted value. So if this parser reads something differently from
bash, the result may surprise, but it has still been checked.
"""

import re
from typing import NamedTuple

from ..wire.variables import in_bash, is_name
from .arithmetic import arithmetic
from .commands import Assignment, Commands, Redirect
from .expansions import WordReader
from .variables import settable
from .words import Part, Refusal, Word, plain_text, show

_ENDS = r"(?=[ \t\n|&;<>()]|\Z)"
_BLANKS = r"(?>(?:[ \t]|\\\n)*)(?:#[^\n]*)?"
_CLOSER = rf"(?:then|elif|else|fi|do|done|esac|\}}){_ENDS}|\)|;[;&]|\Z"
_OPENER = rf"(?:if|while|until|for|case|function|select|coproc|\{{|\[\[){_ENDS}|\(\(?"
_REDIRECT = r"[0-9]*(?:<<<|<<-?|<&|<>|<(?!\()|>>|>&|>\||>(?!\())|&>>?"
_COMPARISON = rf"(?:==|=~|!=|=|-(?:nt|ot|ef|eq|ne|lt|le|gt|ge)){_ENDS}|[<>]"
_NOT_ALLOWED = {
    "&": "Run the command in the foreground, or write `job start COMMAND`.",
    ">(": "Use a pipe.",
    "function": "Write the commands where they are used, or in a loop.",
    "select": "Use `for`.",
    "coproc": "Use a pipe.",
}


class _Document(NamedTuple):
    number: int
    delimiter: str
    is_literal: bool
    strips_tabs: bool


class Parser(WordReader):
    def __init__(self, text: str, commands: Commands) -> None:
        super().__init__(text, commands.script)
        self._commands = commands
        self._documents: list[_Document] = []  # whose text starts on the next line
        self._substitution_start = -1

    def whole(self) -> str:
        code = self._list(may_be_empty=True)
        if self.at < len(self.text):
            raise self.unclear()
        self._read_documents()
        return code

    def substitution(self, text: str | None = None) -> str:
        with self.script.nested("Commands"):
            parser = self if text is None else Parser(text, self._commands)
            outer = parser._documents
            parser._documents = []
            parser.take(_BLANKS)
            start = parser._substitution_start = parser.at
            if text is not None:
                return self.script.function(parser.whole())
            code = self._list(may_be_empty=True)
            if self._documents or not self.take(r"\)"):
                raise self.unclear(start)
            self._documents = outer
            return self.script.function(code)

    def _next(self, pattern: str) -> str:
        """Takes the next token if it matches."""
        self.take(_BLANKS)
        return found[0] if (found := self.take(pattern)) else ""

    def _keyword(self, words: str) -> str:
        return self._next(f"(?:{words}){_ENDS}")

    def _expect(self, word: str) -> str:
        if not self._keyword(re.escape(word)):
            raise Refusal(f"`{word}` is missing. {self.unclear()}")
        return word

    def _newlines(self) -> bool:
        found = False
        while self._next("\n"):
            self._read_documents()
            found = True
        return found

    def _word(self) -> list[Part]:
        self.take(_BLANKS)
        if not (parts := self.parts()):
            raise self._stray()
        return parts

    def _words(self) -> list[Word]:
        words = []
        while self.take(_BLANKS) and (parts := self.parts()):
            words += self.script.words(parts)
        return words

    def _stray(self) -> Refusal:
        found = self.peek(r"&(?!&)|>\(")
        return _not_allowed(found[0], found[0]) if found else self.unclear()

    def _list(self, may_be_empty: bool = False) -> str:
        items = []
        self._newlines()
        while not self.peek(_CLOSER):
            code = self._pipeline()
            while operator := self._next(r"&&|\|\|"):
                self._newlines()
                code += f" {operator} {self._pipeline()}"
            items.append(code)
            if not (bool(self._next(";(?![;&])")) | self._newlines() or self.peek(_CLOSER)):
                raise self._stray()
        if not items and not may_be_empty:
            raise self.unclear()
        return "; ".join(items)

    def _pipeline(self) -> str:
        code = ""
        while word := self._keyword("!|time"):
            self.script.count_operator()
            if word == "time":
                self._commands.allow_timing()
                if self._keyword("-p"):
                    word += " -p"
            code += f"{word} "
        code += self._command()
        while operator := self._next(r"\|&|\|(?!\|)"):
            self._newlines()
            code += f" {operator} {self._command()}"
        return code

    def _command(self) -> str:
        if not (opener := self._next(_OPENER)):
            self.script.count_operator()
            return self._simple()
        with self.script.nested("Commands"):
            code = self._compound(opener, self.at - len(opener))
        redirects = []
        while operator := self._next(_REDIRECT):
            redirects.append(self._redirect(operator))
        return self._commands.redirected(code, redirects)

    def _compound(self, opener: str, start: int) -> str:
        match opener:
            case "(" | "((":
                code = self._list() if opener == "(" else self.arithmetic(")")
                if not self.take(r"\)" * len(opener)):
                    raise self.unclear(start)
                return f"{opener} {code} {')' * len(opener)}"
            case "{":
                return f"{{ {self._list()}; {self._expect('}')}"
            case "if":
                code = ""
                word = "if"
                while word in ("if", "elif"):
                    code += f"{word} {self._list()}; {self._expect('then')} {self._list()}; "
                    word = self._keyword("elif|else")
                return code + (f"else {self._list()}; " if word else "") + self._expect("fi")
            case "while" | "until" | "for":
                head = self._for() if opener == "for" else self._list()
                return f"{opener} {head}; {self._expect('do')} {self._list()}; {self._expect('done')}"
            case "case":
                return self._case()
            case "[[":
                return self._condition()
        raise _not_allowed(opener, self.text[start:])

    def _for(self) -> str:
        if self._next(r"\(\("):
            clauses = []
            for end in (";", ";", r"\)\)"):
                clauses.append(self.arithmetic(";)"))
                if not self.take(end):
                    raise self.unclear()
            head = f"(( {' ; '.join(clauses)} ))"
        else:
            name = settable("".join(part.text for part in self._word()))
            self._newlines()
            head = " ".join([name, self._expect("in"), *map(Word.source, self._words())])
        self._next(";")
        self._newlines()
        return head

    def _case(self) -> str:
        code = f"case {self.script.operand(self._word())}"
        self._newlines()
        code += f" {self._expect('in')}"
        self._newlines()
        while not self._keyword("esac"):
            self.script.count_operator()
            self._next(r"\(")
            patterns = [self.script.operand(self._word())]
            while self._next(r"\|"):
                patterns.append(self.script.operand(self._word()))
            if not self._next(r"\)"):
                raise self.unclear()
            code += f" ( {' | '.join(patterns)} ) {self._list(may_be_empty=True)} "
            if not (ending := self._next(";;&|;;|;&")) and not self.peek("esac"):
                self._expect("esac")
            code += ending or ";;"
            self._newlines()
        return f"{code} esac"

    def _condition(self) -> str:
        tokens = ["[["]
        depth = 0
        while tokens[-1] != "]]":
            self._newlines()
            while opener := self._next(rf"\(|!{_ENDS}"):
                self.script.count_operator()
                depth += opener == "("
                tokens.append(opener)
            tokens.append(self._test())
            while depth and self._next(r"\)"):
                depth -= 1
                tokens.append(")")
            self._newlines()
            if not (joint := self._next(r"&&|\|\|" if depth else rf"&&|\|\||\]\]{_ENDS}")):
                raise self.unclear()
            self.script.count_operator()
            tokens.append(joint)
        return " ".join(tokens)

    def _test(self) -> str:
        operand = self.script.operand
        if self._keyword("-v"):
            if not is_name(name := plain_text(self._word()) or ""):
                raise Refusal("`-v` needs a variable's name, written out. Or test its value with -n.")
            return f"-v {in_bash(name)}"
        if operator := self._keyword("-[a-hknprstuwxzGLNOS]"):
            return f"{operator} {operand(self._word())}"
        left = self._word()
        if not (operator := self._next(_COMPARISON)):
            return f"-n {operand(left)}"
        if operator in ("-eq", "-ne", "-lt", "-le", "-gt", "-ge"):  # bash evaluates both sides
            return f'"{arithmetic(left, self.script)}" {operator} "{arithmetic(self._word(), self.script)}"'
        return f"{operand(left)} {operator} {operand(self._regex() if operator == '=~' else self._word())}"

    def _regex(self) -> list[Part]:
        """A word in which `|`, and anything between parentheses, is plain text."""
        self.take(_BLANKS)
        parts = self.parts()
        depth = 0
        while found := self.take("[ \t\n|&;<>()]" if depth else "[|(]"):
            depth += (found[0] == "(") - (found[0] == ")")
            parts += [Part(found[0]), *self.parts()]
        if depth or not parts:
            raise self.unclear()
        return parts

    def _simple(self) -> str:
        start = self.at
        fills_substitution = self.at == self._substitution_start
        assignments: list[Assignment] = []
        words: list[Word] = []
        redirects: list[Redirect] = []
        if self.peek(_CLOSER):
            raise self.unclear()
        while True:
            assigns = not words or (words[0] == Word("export") and self._commands.is_builtin(words[0]))
            if operator := self._next(_REDIRECT):
                redirects.append(self._redirect(operator))
            elif assigns and (found := self.take(r"([A-Za-z_][A-Za-z0-9_]*)(\+?=)")):
                assignments.append(self._assignment(found))
            elif parts := self.parts():
                words += self.script.words(parts)
            else:
                break
        if len(words) == 1 and self.peek(r"\([ \t]*\)"):
            raise _not_allowed("function", self.text[start:])
        if not (assignments or words or redirects) or self.peek(r"\(|>\("):
            raise self._stray()
        if fills_substitution and not (assignments or words) and self.peek(r"\)|\Z"):
            return self._commands.content(redirects)
        return self._commands.simple(assignments, words, redirects)

    def _assignment(self, start: re.Match[str]) -> Assignment:
        value: list[Part] = []
        items = None
        if self.take(r"\("):
            items = self._words()
            while self._newlines():
                items += self._words()
            if not self.take(rf"\){_ENDS}"):
                raise self.unclear(start.start())
        else:
            value = self.parts()
        return Assignment(start[1], start[2], value, items, self.text[start.start() : self.at])

    def _redirect(self, operator: str) -> Redirect:
        self.script.count_operator()
        if self.take(_BLANKS) and self.peek(r">\("):
            raise self._stray()
        if not (parts := self.parts()):
            raise Refusal(f"{show(operator)} needs a file name after it.")
        if operator.lstrip("0123456789") not in ("<<", "<<-"):
            return Redirect(operator, parts)
        number, mark = self.script.reserve_document()
        delimiter = "".join(part.text for part in parts)
        is_literal = any(part.quoted for part in parts)
        self._documents.append(_Document(number, delimiter, is_literal, operator.endswith("-")))
        return Redirect(operator, parts, mark)

    def _read_documents(self) -> None:
        """Reads here-documents as here-strings, which have no delimiter for bash to find elsewhere."""
        documents = self._documents
        self._documents = []
        for document in documents:
            lines = []
            while self.at < len(self.text):
                found = self.take(r"([^\n]*)\n?" if document.is_literal else r"((?>(?:\\.|[^\n])*))\n?")
                assert found
                line = found[1].lstrip("\t") if document.strips_tabs else found[1]
                if line == document.delimiter:
                    break
                lines.append(line)
            text = "\n".join(lines)
            parts = (
                [Part(text, True)] if document.is_literal else Parser(text, self._commands).quoted_parts("")
            )
            code = self.script.operand(parts or [Part("", True)])
            self.script.fill_document(document.number, f"<<< {code}" if lines else "< /dev/null")


def _not_allowed(kind: str, text: str) -> Refusal:
    return Refusal(f"{show(text)} is shell syntax that is not allowed. {_NOT_ALLOWED[kind]}")
