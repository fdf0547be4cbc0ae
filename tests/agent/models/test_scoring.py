"""The rule that scores every harness on WikiTableQuestions."""

from pathlib import Path

import pytest

TABLE = "Nation,Gold\nSouth Korea,9\nKorea,3\nSpain,1\n"


@pytest.mark.parametrize(
    ("question", "expected", "right", "wrong"),
    [
        ("who won most?", ["South Korea"], ["south korea", "It is South Korea, with 9."], ["Korea", TABLE, ""]),
        ("who won 3?", ["Korea"], ["Korea won 3."], ["South Korea won 3."]),
        ("who is last, after the south?", ["Spain"], ["Spain is after South Korea."], ["Spain or Korea"]),
        ("who beat spain?", ["Korea", "South Korea"], ["['Korea', 'South Korea']", "South Korea and Korea beat Spain."], ["Korea", "South Korea"]),
        ("who won more, spain or korea?", ["Korea"], ["Korea won more than Spain."], ["Spain won more than Korea."]),
        ("how many won 2 or more?", ["4"], ["4", "4.0", "np.int64(4)", "Four won 2 or more."], ["14", "4 or 5", "2"]),
        ("how long?", ["1,200 years"], ["1200"], ["200 years"]),
        ("did spain win?", ["no"], ["No, it did not."], ["Yes", "Not known"]),
    ],
)  # fmt: skip
def test_a_bare_value_and_a_sentence_score_alike(question, expected, right, wrong, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks" / "harness")
    import wtq

    task = wtq.TableTask("", question, "", {wtq.TABLE: TABLE}, answers=tuple(expected))
    assert [answer for answer in right + wrong if task.is_right(answer)] == right
