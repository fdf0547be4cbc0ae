import io

import pytest

from sandbox.agent.cli.display import PlainConsole, TurnView


def shown(text):
    screen = PlainConsole(stream := io.StringIO())
    screen.width = 40
    view = TurnView(screen, markdown=True)
    for start in range(0, len(text), 3):
        view.prose(text[start : start + 3])
    view.answer(text)
    view.end_line()
    return [line.strip() for line in stream.getvalue().splitlines() if line.strip()]


def test_headings_styles_lists_tables_and_code_are_drawn():
    text = "## Sales\n\n**Oslo** sold *most*: `x`，**北京**第二\n\n- a\n\n- b\n\n| city | n |\n|---|---|\n| Oslo | 4 |\n\n```python\na = 1\n\nb = 2\n```"
    heading, line, *rest = shown(text)
    assert (heading, line, rest[:2]) == ("Sales", "Oslo sold most: x，北京第二", ["• a", "• b"])
    assert ["Oslo", "4"] in [row.split() for row in rest] and rest[-2:] == ["a = 1", "b = 2"]


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 and 2**3**2 and a * b * c",
        "__init__.py, _x_ and *.py or *.txt",
        "List<int> and <b>x</b> &#x202e; &amp;",
        "[here](http://a.invalid) ![x](y.png)",
        "[/bold] :smile: C:\\*\\.x ~~1~~",
        "Oslo 4\nRome 5\n===",
        "1. Oslo\n5. Rome\n9. Bern",
        "| a |\n|---|\n| 1 | 2 |",
    ],
)
def test_what_only_looks_like_markdown_stays_as_written(text):
    assert shown(text) == text.split("\n")


def test_a_list_too_long_to_parse_again_at_each_token_is_drawn_whole():
    items = [f"item {n}" for n in range(200)]
    text = "".join(f"- **{item}**\n" for item in items) + "\nThat is all."
    assert shown(text) == [*(f"• {item}" for item in items), "That is all."]


def test_nothing_is_cropped_and_no_control_character_gets_through():
    assert shown("\x1b]0;title\x07") == ["\\x1b]0;title\\x07"]
    long = "7" * 150
    for text in long, f"```\n{long}\n```", f"| a |\n|---|\n| {long} |", f"# {long}", f"- {long}":
        assert "".join(shown(text)).count("7") == 150
