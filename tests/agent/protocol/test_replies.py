import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import ScriptedModel
from support import CASES

from sandbox.agent.protocol.replies import (
    BAD_JSON,
    CUT_OFF,
    EMPTY,
    UNREADABLE,
    Reading,
    prose_so_far,
    read_reply,
)

TOOLS = {"python": ["code"], "terminal": ["command"], "weather": ["city", "unit"], "now": []}
SHARED = [json.loads(line) for line in (CASES / "replies.jsonl").read_text(encoding="utf-8").splitlines()]
CODE = "print(2)"


@pytest.mark.parametrize("case", SHARED, ids=lambda case: case["id"])
def test_each_kind_of_reply_leads_the_agent_to_do_what_it_means(case, ask):
    messages = ask(ScriptedModel([case["reply"], "done"]), protocol="text")
    if "answer" in case:
        assert [message.text for message in messages[1:]] == [case["answer"]]
    elif "tool" in case:
        (call,) = messages[1].tool_calls
        assert (call["name"], *call["args"].values()) == (case["tool"], case["input"])
        assert messages[2].artifact["status"] == "ok"
    else:
        assert f"Did you mean {case['retry_naming']}?" in messages[2].text
        assert messages[2].artifact is None


@pytest.mark.parametrize(
    "reply",
    [
        "**Action:** `python`\n**Action Input:** `print(2)`",
        "Action 1: Python_REPL\r\nAction Input 1: print(2)\r\nObservation 1: 7",
        "Action: python, Action Input: print(2)",
        'Action: python\nAction Input: "print(2)"',
        'Action: python\nAction Input: {"code": "print(2)"}',
        "Action: python\n```python\nprint(2)\n```",
        "Action:\n```python\nprint(2)\n```",
        "Action: python\nAction Input: ```print(2)```",
        "Action: python\nAction Input:\n```\nprint(2)\n```\nThat should do it.",
        "思考：算一下\n行动：python\n行动输入：print(2)\n观察：3",
        'Action: {"action": "python", "action_input": {"query": "print(2)"}}',
        "{'name': 'python', 'arguments': {'code': 'print(2)'}}",
        '```json\n[{"function": {"name": "functions.python", "arguments": "{\\"code\\": \\"print(2)\\"}"}}]\n```',
        '[TOOL_CALLS][{"name": "python", "arguments": {"code": "print(2)"}}]',
        '<|python_tag|>{"name": "python", "parameters": {"code": "print(2)"}}',
        "<tool_call>\n<function=python>\n<parameter=code>\nprint(2)\n</parameter>\n</function>\n</tool_call>",
        "Action: Python REPL\nAction Input: print(2)\nObserv",
        "Action: python\nAction Input: print(2)<|im_end|>",
        "工具：python\n工具输入：print(2)\n观察结果：3",
        'I will run it: {"name": "python", "arguments": {"code": "print(2)"}}',
        '{"tool_calls": [{"type": "function", "function": {"name": "python", "arguments": {"code": "print(2)"}}}]}',
        '{"action": {"name": "python", "args": {"code": "print(2)"}}}',
        '{"tool": "python", "code": "print(2)"}',
        '<tool_call>\n```json\n{"name": "python", "arguments": {"code": "print(2)"}}\n```\n</tool_call>',
        "<tool_call>python\n<arg_key>code</arg_key>\n<arg_value>print(2)</arg_value>\n</tool_call>",
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>python\n```json\n{"code": "print(2)"}\n```',
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>python<｜tool▁sep｜>{"code": "print(2)"}<｜tool▁call▁end｜>',
        '✿FUNCTION✿: python\n✿ARGS✿: {"code": "print(2)"}\n✿RESULT✿: 3',
        '[TOOL_CALLS]python[ARGS]{"code": "print(2)"}',
        '<function_calls>\n<invoke name="python"><parameter name="code">print(2)</parameter></invoke>',
        '[python(code="print(2)")]',
        '<|channel>thought\n```bash\nls\n```<channel|>Sure.<|tool_call>call:python{code:<|"|>print(2)<|"|>}<tool_call|><|tool_response>',
        '<|tool_call>call:python{ code: "print(2)" }<tool_call|>',
        "<start_function_call>call:python{code:<escape>print(2)<escape>}<end_function_call>",
        'call:python{code:<|"|>print(2)<|"|>}',
        '<|tool_call_begin|> python:3 <|tool_call_argument_begin|> {"code": "print(2)"} <|tool_call_end|>',
        '<|start|>assistant to=functions.python<|channel|>commentary json<|message|>{"code": "print(2)"}',
        ' to=functions.python<|channel|>commentary<|message|>{"code": "print(2)"}<|call|>',
        "<|channel|>analysis<|message|>```bash\nls\n```<|end|><|start|>assistant<|channel|>analysis to=python code<|message|>print(2)<|call|>",
        "<|channel|>final<|message|>```python\nprint(2)\n```<|return|>",
        'analysisRun it.assistantcommentary to=functions.python json{"code": "print(2)"}',
        '<|action_start|><|plugin|>{"name": "python", "parameters": {"code": "print(2)"}}<|action_end|>',
        '<|tool_call_start|>[python(code="print(2)")]<|tool_call_end|>',
        *(
            f"行动：python\n行动输入：print(2)\n{label}：3"
            for label in ("最终回复", "最終回答", "行动", "final_answer")
        ),
        "```python print(2)```",
        "1. Run:\n   ```Python\n   print(2)\n   ```",
        "~~~py\nprint(2)\n~~~",
        "```python\nprint(2)```",
        "```python\nprint(2)\n```\nOutput: 3\n```python\nprint(3)\n```\nFinal Answer: 3",
        "The file is:\n```text\nAction: terminal\nAction Input: ls\n```\nSo:\n```python\nprint(2)\n```",
        "Maybe\n```bash\nls\n```\n</think>\n```python\nprint(2)\n```",
        "Well. <think>Final Answer: 3</think>\n```python\nprint(2)\n```",
    ],
)
def test_a_call_is_read_however_it_is_dressed(reply):
    reading = read_reply(reply, TOOLS)
    assert (reading.tool, reading.arguments) == ("python", {"code": CODE})


@pytest.mark.parametrize(
    "code",
    [
        'print("Final Answer: 3")',
        'text = """\n```\nAction: x\n"""',
        'print("<think>", "</think>")',
        "{'a': 1}",
        'print("<|channel|>final<|message|>", "<|tool_call>")',
    ],
)
def test_code_that_looks_like_the_protocol_arrives_whole(code):
    assert read_reply(f"```python\n{code}\n```", TOOLS).arguments == {"code": code}


def test_a_call_in_a_code_tag_among_prose_is_read_and_never_streamed():
    reply = 'I will run <code>{"name": "python", "arguments": {"code": "1"}}</code> now.'
    assert read_reply(reply, TOOLS) == Reading("I will run", "python", {"code": "1"})
    assert all("I will run ".startswith(prose_so_far(reply[:end])) for end in range(len(reply)))
    for answer in 'It is <code>{"name": "Oslo"}</code>.', "Use <code>print(1)</code>.":
        assert read_reply(answer, TOOLS) == Reading(answer)


def test_a_label_inside_a_string_does_not_end_an_action_input():
    code = 'log = """\nObservation: rain\n"""'
    assert read_reply(f"Action: python\nAction Input: {code}\nObservation: 3", TOOLS).arguments == {
        "code": code
    }


@pytest.mark.parametrize("reply", ["Action: python(print(2))", "Action: python[print(2)]"])
def test_an_action_with_its_input_in_brackets_is_corrected(reply):
    assert "Action Input" in read_reply(reply, TOOLS).problem


@pytest.mark.parametrize(
    ("reply", "arguments"),
    [
        ('Action: weather\nAction Input: {"city": "北京", "unit": "C"}', {"city": "北京", "unit": "C"}),
        ("Action: weather\nAction Input: 北京", {"city": "北京"}),
        ("Action: now\nAction Input: None", {}),
        ("Action: now", {}),
        ("<|tool_call>call:now{}<tool_call|>", {}),
        (
            '<|tool_call>call:weather{city:<|"|>a,b:"c"}\\n\n<|"|>,unit:{deep:[1,true,<|"|><|"|>]}}<tool_call|>',
            {"city": 'a,b:"c"}\\n\n', "unit": {"deep": [1, True, ""]}},
        ),
    ],
)
def test_the_arguments_of_other_tools_are_read_by_their_names(reply, arguments):
    reading = read_reply(reply, TOOLS)
    assert reading.tool in reply and reading.tool and reading.arguments == arguments


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("**Final Answer:** run\n```bash\nls\n```", "run\n```bash\nls\n```"),
        ("I know it. Final Answer: 4\nAction: python\nAction Input: 1", "4\nAction: python\nAction Input: 1"),
        ("最终答案：75", "75"),
        ("## Final Answer\n```python\n1\n```", "```python\n1\n```"),
        ("**Final Answer**\n\n```bash\nls\n```", "```bash\nls\n```"),
        ("最终回答：\n```python\n1\n```", "```python\n1\n```"),
        ("工具：Python\n步骤：先读文件", None),
        ("dict(a=1) makes a dictionary.", None),
        ('The record is: {"name": "Ada", "code": 7}', None),
        (
            '```json\n{"action": "Final Answer", "action_input": "```python\\n1\\n```"}\n```',
            "```python\n1\n```",
        ),
        ("Action: Final Answer\nAction Input: 4", "4"),
        ("Action: None\nFinal Answer: 4", "4"),
        ("<think>```python\n1\n```</think>4", "4"),
        ('{"name": "Ada", "age": 36}', None),
        ('{"name": "python", "version": 3}', None),
        ("Action: restart the server", None),
        ("Qwen writes `<tool_call>`, and gpt-oss `<|channel|>`.", None),
        ("<|channel>thought\nEasy.<channel|>4<turn|>", "4"),
        ("<|channel|>final<|message|>Use:\n```python\n1\n```<|return|>", "Use:\n```python\n1\n```"),
        ("<|channel|>final<|message|>Final Answer: 4<|end|>", "4"),
        ("analysisEasy.assistantfinalIt is 4.", "It is 4."),
        ("analysis shows 4.", None),
        ("It printed:\n```\nls\n```", None),
    ],
)
def test_an_answer_runs_nothing(reply, answer):
    reading = read_reply(reply, TOOLS)
    assert (reading.text, reading.tool, reading.problem) == (answer or reply, "", "")


@pytest.mark.parametrize(
    ("reply", "cut_off", "problem"),
    [
        ("```python\nfiles = files[:1", False, CUT_OFF),
        ("Action: python\nAction Input: x = 10", True, CUT_OFF),
        ('{"action": "python", "action_input": "x = 1', True, CUT_OFF),
        ("<think>I could\n```python\n1\n```", True, CUT_OFF),
        ('<tool_call>{"name": "python", "arguments": {"code": print(2)}}</tool_call>', False, BAD_JSON),
        ("<tool_call>python<arg_key>code</arg_key><arg_value>x = 1", True, CUT_OFF),
        ('<invoke name="python"><parameter name="code">x = 1', True, CUT_OFF),
        ('[TOOL_CALLS]python[ARGS]{"code": "x = 1', True, CUT_OFF),
        (" \n", False, EMPTY),
        ("(My reply was empty.)", False, EMPTY),
        ("Final Answer: (My reply was empty.)", False, EMPTY),
        ("<|channel|>analysis<|message|>Hm, so", True, CUT_OFF),
        ("<|channel|>analysis to=python code<|message|>x = 10", True, CUT_OFF),
        ('<|channel|>commentary to=functions.python<|message|>{"code": "x = 1', False, UNREADABLE),
        ("<|channel|>commentary to=functions.python <|constrain|>js", False, UNREADABLE),
        ('<|tool_call>call:python{code:<|"|>x = {}', False, UNREADABLE),
        ('<|tool_call_begin|>functions.python:0<|tool_call_argument_begin|>{"code": "x', False, UNREADABLE),
        ("<|tool_calls_section_begin|>", False, UNREADABLE),
        ("<acme:tool_use>run print(2)</acme:tool_use>", False, UNREADABLE),
        ('<tool_call name="python">print(2)', False, UNREADABLE),
        ("python print(2)</tool_call>", False, UNREADABLE),
    ],
)
def test_a_broken_reply_is_a_problem_and_no_call(reply, cut_off, problem):
    reading = read_reply(reply, TOOLS, cut_off=cut_off)
    assert (reading.tool, reading.problem[: len(problem)]) == ("", problem)


@pytest.mark.parametrize(
    ("reply", "prose"),
    [
        ("<think>hm</think>Thought: Let me see.\nAction: python\nAction Input: 1", "Let me see."),
        ("Let me see.\n```python\n1\n```", "Let me see."),
        ('{"name": "python", "arguments": {}}', ""),
        ('Running: {"name": "python", "arguments": {}}', "Running:"),
        ("好。<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}", "好。"),
        *(
            (case["reply"], case.get("answer", ""))
            for case in SHARED
            if case["id"].startswith(("gemma", "kimi", "harm"))
        ),
        ("<|channel>thought\nHm.<channel|>It is 4.<turn|>", "It is 4."),
        (
            "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant to=functions.now<|message|>{}",
            "One moment.",
        ),
        ("Well. [TOOL_CALLS]now[ARGS]{}", "Well."),
        ('Well. <invoke name="now"></invoke>', "Well."),
        ("最终回复：4", "4"),
        ("Final Answer: use `x`:\n```python\n1\n```", "use `x`:\n```python\n1\n```"),
    ],
)
def test_streamed_prose_never_shows_the_protocol(reply, prose):
    stages = [prose_so_far(reply[:end]).rstrip() for end in range(len(reply) + 1)]
    assert stages[-1] == prose
    assert all(prose.startswith(stage) for stage in stages)


PIECES = [
    "Action:",
    "Action Input:",
    "python",
    "```",
    "~~~",
    "\n",
    " ",
    "{",
    "}",
    '"name":',
    '"',
    "[",
    "<think>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "analysis",
    "assistantfinal",
    "to=python",
    "call:python",
]


@settings(deadline=None, database=None, max_examples=300)
@given(
    st.lists(st.sampled_from([*PIECES, "</think>", "<tool_call>", "Final Answer:", "\r", "\0"])).map("".join)
)
def test_any_text_is_a_call_an_answer_or_a_problem(reply):
    reading = read_reply(reply, TOOLS)
    assert reading.tool or reading.text or reading.problem
    assert len(prose_so_far(reply)) <= len(reply)
