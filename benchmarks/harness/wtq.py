"""Questions of WikiTableQuestions (Pasupat and Liang, 2015; CC BY-SA 4.0), and the rule that scores them."""

import csv
import io
import json
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from tasks import Task, numbers_in

TABLE = "table.csv"
_COUNTS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_QUANTITY = re.compile(r"\$?(-?[\d,]*\.?\d+)( ?[a-z%]+)?")
_OPPOSITES = [("yes", "no"), ("more", "less"), ("before", "after"), ("above", "below"), ("higher", "lower")]


@dataclass(frozen=True)
class TableTask(Task):
    answers: tuple[str, ...] = ()

    def is_right(self, answer: str) -> bool:
        """The answer must hold what is expected and no alternative to it. Its other words do not matter.

        So a bare value, a list and a sentence score alike, and a printed column or table scores nothing.
        """
        quantities = [_QUANTITY.fullmatch(each.lower()) for each in self.answers]
        if all(quantities):
            expected = {number for found in quantities if found for number in numbers_in(found[1])}
            stated = set(numbers_in(_in_digits(answer)))
            return expected <= stated <= expected | set(numbers_in(_in_digits(self.question)))

        # A remark in brackets, as in "Terminal 2 (CT2)", may be left out.
        forms = [{_plain(each), _plain(re.sub(r"(?<=.) \(.*\)$", "", each))} for each in self.answers]
        own, asked = set().union(*forms), _plain(self.question)
        names = sorted(own | self._alternatives(own), key=len, reverse=True)
        pattern = "|".join(re.escape(name.strip()) for name in names if name.strip())
        named = [f" {name} " for name in re.findall(rf"(?<= )(?:{pattern})(?= )", _plain(answer))]
        if not all(each.intersection(named) for each in forms):
            return False
        if " or " in asked and len(forms) == 1 and set("".join(own).split()) & set(asked.split()):
            return named[0] in own  # "A or B?" is answered by the first that is named
        # The answer may repeat what the question names, and in full where that has half of it.
        given = [
            2 * sum(f" {word} " in asked for word in name.split()) >= len(name.split()) for name in named
        ]
        return all(name in own or is_given for name, is_given in zip(named, given, strict=True))

    def _alternatives(self, own: set[str]) -> set[str]:
        """The other cells of the columns that hold the answer."""
        rows = list(csv.reader(io.StringIO(self.files[TABLE])))[1:]
        columns = [set(map(_plain, column)) for column in [*zip(*rows, strict=False), *_OPPOSITES]]
        if exact := [column for column in columns if column & own]:
            return set().union(*exact)
        others = [{cell for cell in column if not any(each in cell for each in own)} for column in columns]
        return set().union(*(rest for rest, column in zip(others, columns, strict=True) if rest != column))


def _plain(text: str) -> str:
    """Lower-case words without accents, with a space on both sides of each."""
    letters = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return " {} ".format(" ".join(re.findall(r"[^\W_]+", re.sub(r"\\n|\\xa0", " ", letters).casefold())))


def _in_digits(text: str) -> str:
    text = re.sub(r"\b(float|int)\d+\b|(?<=\w)-", " ", text.lower())  # np.int64(4), and F-86 is not -86
    return re.sub(rf"\b({'|'.join(_COUNTS)})\b", lambda word: str(_COUNTS.index(word[0])), text)


def load(folder: Path, half: str) -> list[Task]:
    """`questions.jsonl` has an `id`, `question`, `table`, `answers` and `half` on each line."""
    rows = map(json.loads, (folder / "questions.jsonl").read_text(encoding="utf-8").splitlines())
    return [
        TableTask(
            f"wtq-{row['id']}",
            row["question"],
            " | ".join(row["answers"]),
            {TABLE: (folder / row["table"]).read_text(encoding="utf-8")},
            answers=tuple(row["answers"]),
        )
        for row in rows
        if row["half"] == half
    ]
