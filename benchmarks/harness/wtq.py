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
        wanted = [_plain(re.sub(r"(?<=.) \(.*\)$", "", each)) for each in self.answers]
        said, asked = _plain(answer), _plain(self.question)
        if not all(each in said for each in wanted):
            return False
        rows = list(csv.reader(io.StringIO(self.files[TABLE])))[1:]
        columns = [set(map(_plain, column)) for column in [*zip(*rows, strict=False), *_OPPOSITES]]
        own = {*wanted, *map(_plain, self.answers)}
        rivals = {cell for column in columns if column & own for cell in column - own if cell.strip()}
        for each in sorted(own, key=len, reverse=True):
            said = said.replace(each, " \0 ")
        if (
            any(each in asked or set(each.split()) & set(asked.split()) for each in wanted)
            and " or " in asked
        ):
            return not any(rival in said.partition("\0")[0] for rival in rivals)  # "A or B?": the first named
        return not any(rival in said and rival not in asked for rival in rivals)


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
