"""What a model is told of a table's real cells: before it writes code, and when its code finds nothing."""

import io

import pandas as pd
import pytest
from scripted import ScriptedModel, call

from sandbox import Sandbox
from sandbox.agent.prompting import hints, mentions

TABLE = """Runner,Club,"Day\nof race",Bib,Prize,Distance,Club,城市
Zoë van Dijk,North Harriers,Oct 4,101,"1,500",9 km,A,北京
Ian Brown,North Harriers B,Oct 11,225,900,10 km,B,上海市
Ana Silva,"Porto, Portugal",Nov 2,7,250,21 km,C (old),北京
"""
LOAD = "import pandas as pd\ndf = pd.read_csv('races.csv', thousands=',')\n"


@pytest.fixture(scope="module")
def box(any_backend):
    with Sandbox(any_backend) as box:
        box.write_file("races.csv", TABLE.encode())
        yield box


@pytest.mark.parametrize(
    ("question", "rows"),
    [
        ("how far did zoe van dijk run?", [[0]]),
        ("Who ran further, Silva or Brown?", [[2], [1]]),
        ("How many races were in October?", [[0, 1]]),
        ("Who runs for North Harriers?", [[0]]),
        ("Who is from portugal?", [[2]]),
        ("Who wore 225, and who won 1,500?", [[1], [0]]),
        ("北京有几个人？上海呢？", [[0, 2], [1]]),
        ("How many won more than 250?", []),
        ("Which club has the longest distance in races.csv?", []),
    ],
)
def test_each_value_that_a_question_names_gets_a_condition_that_finds_its_rows(question, rows, box):
    found = mentions.note(box, question).removeprefix(mentions.MENTIONS_HEADING).strip()
    df = pd.read_csv(io.StringIO(TABLE), thousands=",")
    assert [list(df.index[eval(each, {"df": df})]) for each in found.split("; ") if each] == rows


def test_among_several_tables_only_one_that_the_question_names_is_searched(any_box):
    for name in ("races.csv", "other.csv"):
        any_box.write_file(name, TABLE.encode())
    assert not mentions.note(any_box, "How far did Brown run?")
    assert "'Ian Brown'" in mentions.note(any_box, "How far did Brown run, by races.csv?")


@pytest.mark.parametrize(
    ("code", "hint"),
    [
        ("print(len(df[df['Runner'] == 'ian brown']))", "Use df['Runner'] == 'Ian Brown'"),
        ("df[df['Club'] == 'Ana Silva']['Bib'].iloc[0]", "Use df['Runner'] == 'Ana Silva'"),
        ("df[df['Runner'].str.contains('Eve')]", "Its values: 'Zoë van Dijk', 'Ian Brown', 'Ana Silva'"),
        ("df[df['Bib'] == '225']['Runner']", "Use df['Bib'] == 225"),
        ("df = df[df['Bib'] == 3]\nprint(df)", "df has no rows now"),
        ("df['runner']", "Replace 'runner' with one of the columns of df: 'Runner', 'Club', 'Day\\nof race'"),
        ("df['Distance'].max()", "holds text such as '9 km', '10 km', '21 km', not numbers"),
        ("df[df['Distance'] > 9]", "not numbers"),
        ("df['Day\\nof race'].dt.month", "pd.to_datetime(df['Day\\nof race']"),
        ("df['Day\\nof race'].max()", "pd.to_datetime("),
        (
            "df[df['Bib'] == 225]['Runner'].iloc[1]",
            "Below it is df.loc[df.index[df['Bib'] == 225][0] + 1, 'Bib']",
        ),
        ("print(df['Prize'].idxmax())", "Use print(df.loc[df['Prize'].idxmax(), 'Runner'])"),
        ("df = df.set_index('Runner')\ndf['Prize'].idxmax()", ""),
        ("df['Bib'].str.strip()", "holds numbers"),
        ("print(len(df[(df['Runner'] == 'Ian Brown') & (df['Bib'] == 7)]))", ""),
        ("df['Runner'].max(), df['Prize'].sum()", ""),
        ("df[df['Runner'].str.contains('IAN', case=False)]['Bib'].sum() * 0", ""),
        ("1 / 0", ""),
    ],
)
def test_a_step_that_goes_wrong_on_a_frame_is_told_what_the_frame_holds(code, hint, box):
    told = hints.after(box, LOAD + code, box.python(LOAD + code).to_dict())
    assert hint in told if hint else not told


@pytest.mark.parametrize(("question", "is_told"), [("Who won most?", True), ("How many who ran won?", False)])
def test_a_number_is_no_answer_to_who(question, is_told, box):
    code = LOAD + "df['Prize'].max()"
    assert ("asks for a name" in hints.after(box, code, box.python(code).to_dict(), question)) == is_told


@pytest.mark.parametrize(
    ("question", "hint"),
    [
        ("哪个俱乐部的奖金最高？", "print(df.groupby('Club')['Prize'].sum().idxmax())"),
        ("Which club won least?", ".idxmin()"),
        ("Which won at least 5?", ""),
    ],
)
def test_nor_is_a_list_an_answer_to_which_is_the_greatest(question, hint, box):
    code = LOAD + "print(df.groupby('Club')['Prize'].sum())"
    told = hints.after(box, code, box.python(code).to_dict(), question)
    assert hint in told if hint else not told


def test_the_code_that_a_hint_offers_works(box):
    code = LOAD + "df['Distance'].max()"
    offered = hints.after(box, code, box.python(code).to_dict()).partition("each: ")[2]
    assert box.python(f"{offered}\nprint(df['Distance'].max())").stdout == "21.0\n"


def test_the_model_is_shown_both_and_no_example_teaches_a_set_phrase(ask, any_box):
    any_box.write_file("races.csv", TABLE.encode())
    model = ScriptedModel([call("python", code=LOAD + "print(len(df[df['Runner'] == 'Brown']))"), "done"])
    ask(model, "How often did Brown run?", protocol="text")
    *examples, question, _, observation = model.seen[1]
    assert question.text.endswith("df['Runner'] == 'Ian Brown'\n\nHow often did Brown run?")
    assert "0\n[sandcell] No row has 'Brown' in df['Runner']" in observation.text
    assert not any("The result is" in message.text for message in examples)
