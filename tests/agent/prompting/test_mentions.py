"""What a model is told of a table's real cells before it writes code."""

import io

import pandas as pd
import pytest
from langchain_core.messages import HumanMessage
from scripted import ScriptedModel

from sandbox import Sandbox
from sandbox.agent import create_sandbox_agent
from sandbox.agent.prompting import mentions

TABLE = """Runner,Club,"Day\nof race",Bib,Prize,Distance,Club,城市
Zoë van Dijk,North Harriers,Oct 4,101,"1,500",9 km,A,北京
Ian Brown,North Harriers B,Oct 11,225,900,10 km,B,上海市
Ana Silva,"Porto, Portugal",Nov 2,7,250,21 km,C (old),北京
"""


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


def test_a_model_without_tool_calling_is_shown_them_and_no_example_teaches_a_set_phrase(ask, any_box):
    any_box.write_file("races.csv", TABLE.encode())
    model = ScriptedModel(["done"])
    ask(model, "How often did Brown run?", protocol="text")
    *examples, question = model.seen[0]
    assert question.text.endswith("df['Runner'] == 'Ian Brown'\n\nHow often did Brown run?")
    assert not any("The result is" in message.text for message in examples)


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_model_with_tool_calling_gets_the_files_and_no_guess(in_blocks, any_box):
    any_box.write_file("races.csv", TABLE.encode())
    questions = ["How often did Brown run?", "And Silva?"]
    model = ScriptedModel(["once", "once"])
    agent = create_sandbox_agent(model, protocol="native", sandbox=any_box)
    messages = []
    for question in questions:
        content = [{"type": "text", "text": question}] if in_blocks else question
        messages = agent.invoke({"messages": [*messages, HumanMessage(content)]})["messages"]
    first, second = (message for message in model.seen[1] if message.type == "human")
    assert "races.csv" in first.text and first.text.endswith(questions[0])
    assert mentions.MENTIONS_HEADING not in first.text
    assert second.content == content
