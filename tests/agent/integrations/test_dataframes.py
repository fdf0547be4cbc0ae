import asyncio
import datetime
import decimal
import inspect
import io
import pickletools
import time

import numpy as np
import pandas as pd
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from scripted import Reply, ScriptedModel, ScriptedServer, call
from support import kill_supervisor, need

from sandbox import Sandbox
from sandbox.agent import PythonAstREPLTool, create_csv_agent, create_pandas_dataframe_agent, load_model
from sandbox.agent.integrations.variables import _Packer

SALES = pd.DataFrame({"city": ["北京", "Oslo"], "sold": [3, 4]})


def frames():
    days = pd.date_range("2024-03-30", periods=3, name="day")
    typed = pd.DataFrame(
        {
            "small": np.array([1, 2, 3], "int8"),
            "large": [2**63 - 1, 0, -1],
            "real": [0.1 + 0.2, np.nan, np.inf],
            "code": ["007", None, "北京"],
            "objects": pd.array(["a", "b", None], dtype=object),
            "mixed": [decimal.Decimal("1.10"), datetime.date(2024, 1, 2), [1, np.float32(2)]],
            "nullable": pd.array([2**62 + 1, None, 3], "Int64"),
            "maybe": pd.array([True, None, False], "boolean"),
            "string": pd.array(["a", None, ""], "string"),
            "size": pd.Categorical(["S", None, "L"], ["S", "M", "L"], ordered=True),
            "when": days.insert(1, pd.NaT)[:3].as_unit("s"),
            "local": days.tz_localize("Europe/Oslo"),
            "offset": pd.to_datetime(["2024-01-01T00:00+08:00"] * 3),
            "took": pd.to_timedelta([1, None, 3], unit="h"),
            "month": days.to_period("M"),
            "bin": pd.cut([1, 5, 9], 2),
        },
        index=days,
    ).astype({"objects": object})
    wide = pd.DataFrame(
        [[1, 2.5]], columns=pd.MultiIndex.from_tuples([("a", 1), ("a", 1)], names=["x", None])
    )
    return {"typed": typed, "wide": wide, "empty": typed.iloc[:0], "bare": typed[[]], "series": typed["size"]}


def test_frames_arrive_with_their_types(box):
    tool = PythonAstREPLTool(sandbox=box, locals={"sent": frames(), "pd": pd, "np": np})
    tool.run(f"import datetime, decimal\n{inspect.getsource(frames)}")
    compare = """
for name, made in frames().items():
    same = pd.testing.assert_series_equal if name == "series" else pd.testing.assert_frame_equal
    same(sent[name], made, check_exact=True)
sent["typed"].iloc[0, 0] = 9
len(sent)"""
    assert tool.run(compare) == "5"
    assert box.list_files() == {}


def test_what_is_sent_names_no_internals_of_pandas_or_numpy():
    _Packer(packed := io.BytesIO(), protocol=2).dump(frames())
    named = {argument for code, argument, _ in pickletools.genops(packed.getvalue()) if code.name == "GLOBAL"}
    assert "decimal Decimal" in named
    # Single values, such as pandas.NA, do go by their own pickles, which hold no layout.
    assert not [name for name in named if name.startswith(("numpy", "pandas.core"))]


def test_a_variable_is_sent_once_and_again_when_replaced(any_box):
    tool = PythonAstREPLTool(sandbox=any_box, globals={"n": 1, "m": 5}, locals={"n": 2})
    tool.run("n += m")
    assert tool.run("n") == "7"
    tool.locals["n"] = 10
    assert tool.run("n, [name for name in dir() if not name.startswith('_')]") == "(10, ['m', 'n'])"


@pytest.mark.parametrize("value", [lambda: 1, ScriptedModel, (n for n in [])])
def test_a_value_that_cannot_travel_is_named(any_box, value):
    with pytest.raises(ValueError, match="'odd' cannot be copied"):
        PythonAstREPLTool(sandbox=any_box, locals={"odd": value}).run("1")


def test_the_agent_answers_as_the_original_is_called(any_backend):
    model = ScriptedModel(
        [call("python", code="print(df.sold.sum())"), lambda seen: f"{seen[-1].text} in all"] * 2
    )
    with create_pandas_dataframe_agent(
        model,
        SALES,
        agent_type="tool-calling",
        allow_dangerous_code=True,
        return_intermediate_steps=True,
        prefix="Be {brief}.",
        backend=any_backend,
    ) as agent:
        answer = agent.invoke({"input": "How many?"})
        assert (answer["input"], answer["output"]) == ("How many?", "7 in all")
        assert [(action.tool, seen) for action, seen in answer["intermediate_steps"]] == [("python", "7")]
        assert agent.run("Again?") == "7 in all"
    system, question = model.seen[0]
    assert "Be {brief}." in system.text and "北京" not in system.text
    assert "北京" in question.text and "'sold' (int64)" in question.text
    assert agent.sandbox.closed


async def test_several_frames_reach_a_model_with_no_tool_calling(any_box):
    model = ScriptedModel(
        ["```python\nprint(len(df1), len(df2))\n```", lambda seen: seen[-1].text], native=False
    )
    agent = create_pandas_dataframe_agent(
        model, [SALES, SALES[:1]], include_df_in_prompt=False, sandbox=any_box
    )
    assert "2 1" in (await agent.ainvoke("Sizes?"))["output"]
    assert "北京" not in str(model.seen)


def test_frames_come_back_after_the_session_is_lost():
    def lose_the_session(messages=None):
        kill_supervisor(box)
        return call("python", code="1")

    with Sandbox(need("restricted")) as box:
        model = ScriptedModel([lose_the_session, call("python", code="len(df)"), lambda seen: seen[-1].text])
        assert create_pandas_dataframe_agent(model, SALES, sandbox=box).run("Rows?") == "2"

        tool = PythonAstREPLTool(sandbox=box, locals={"n": 3})
        tool.start()
        lose_the_session()
        assert "will be back as first given: n" in tool.run("n")
        assert tool.run("n") == "3"


def test_a_wrong_argument_is_named():
    with pytest.raises(ValueError, match="DataFrame"):
        create_pandas_dataframe_agent(ScriptedModel(), {"a": [1]})
    with pytest.raises(TypeError, match="tool"):
        create_pandas_dataframe_agent(ScriptedModel(), SALES, tool=object())


@pytest.mark.parametrize(
    "history",
    [
        [HumanMessage("In euros."), AIMessage("Yes.")],
        [("human", "In euros."), ("ai", "Yes.")],
        "Human: In euros.\nAI: Yes.",
    ],
)
def test_the_chat_history_reaches_the_model(history, any_box):
    model = ScriptedModel(["7"])
    create_pandas_dataframe_agent(model, SALES, sandbox=any_box).invoke(
        {"input": "Sum?", "chat_history": history}
    )
    _, earlier, _, question = model.seen[0]
    assert "In euros." in earlier.text and question.text.endswith("Sum?")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "slow", [call("python", code="import time; time.sleep(25)"), Reply("late", delay=25)]
)
def test_max_execution_time_stops_a_slow_step_or_model_and_the_agent_goes_on(slow, is_async, any_box):
    with ScriptedServer([call("python", code="x = len(df); x"), slow, "Done."]) as server:
        model = load_model("m", base_url=server.url)
        agent = create_pandas_dataframe_agent(
            model, SALES, sandbox=any_box, max_execution_time=2, return_intermediate_steps=True
        )
        started = time.monotonic()
        answer = asyncio.run(agent.ainvoke("Go.")) if is_async else agent.invoke("Go.")
        assert "time limit" in answer["output"] and answer["intermediate_steps"][0][1] == "2"
        assert any_box.python("x").value == "2" and time.monotonic() - started < 15
        assert agent.run("Again.") == "Done."


def test_the_csv_agent_reads_paths_and_open_files(any_box, tmp_path):
    (tmp_path / "a.csv").write_text("n;m\n1;2\n")
    model = ScriptedModel([call("python", code="print(df1.m[0] + df2.m[0])"), lambda seen: seen[-1].text])
    sources = [tmp_path / "a.csv", io.StringIO("n;m\n3;4\n")]
    assert (
        create_csv_agent(model, sources, {"sep": ";"}, sandbox=any_box, allow_dangerous_code=True).run("?")
        == "6"
    )
