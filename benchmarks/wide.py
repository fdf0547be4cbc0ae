"""Times large jobs through the agent's interfaces, and the same at a tenth of the size. Linux only."""

import asyncio
import contextlib
import io
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from deepagents.backends import LocalShellBackend
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from measure import argument_parser, by_name, cost_to

from sandbox import Limits, Sandbox
from sandbox.agent import (
    PythonAstREPLTool,
    PythonREPLTool,
    SandboxMiddleware,
    SandcellBackend,
    ShellTool,
    create_pandas_dataframe_agent,
    create_sandbox_agent,
)
from sandbox.agent.cli import approval, commands, loading, main
from sandbox.agent.cli.display import PlainConsole, TurnView
from sandbox.agent.events import Answer, Text, run_turn

with warnings.catch_warnings(action="ignore"):  # of its sunset
    from langchain_community import tools as community
    from langchain_experimental import agents as their_agents
    from langchain_experimental import tools as their_tools

THREAD = {"configurable": {"thread_id": "t"}}
PEER = " (peer)"
_measured: dict[str, tuple[float, float]] = {}


@contextlib.contextmanager
def measured(name: str) -> Iterator[None]:
    """Notes the block's time, and the rise in this process's memory."""
    with cost_to(Path("/proc/self")) as cost:
        yield
    _measured[name] = cost.milliseconds / 1000, cost.megabytes


def check(got: object, wanted: object) -> None:
    if not (wanted in got if isinstance(got, str) and isinstance(wanted, str) else got == wanted):
        raise ValueError(f"A wrong result cannot be timed: {str(got)[-300:]!r}, not {str(wanted)[:300]!r}")


class Relay(BaseChatModel):
    """Runs the last line of the question as code, and answers with the result. Or it only says `speech`."""

    tool: str = "python"
    argument: str = "code"
    speech: str = ""

    @property
    def _llm_type(self) -> str:
        return "relay"

    def bind_tools(self, tools: Any, **settings: Any) -> Any:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        arguments = {self.argument: messages[-1].text.rpartition("\n")[2]}
        reply = AIMessage("", tool_calls=[{"name": self.tool, "args": arguments, "id": os.urandom(6).hex()}])
        if isinstance(messages[-1], ToolMessage) or messages[0].text.startswith("Summarise"):
            reply = AIMessage(messages[-1].text[-300:])
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _stream(
        self, messages: list[BaseMessage], *args: Any, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        for piece in re.findall(".{1,4}", self.speech, re.DOTALL):
            yield ChatGenerationChunk(message=AIMessageChunk(piece))
        if not self.speech:
            reply: Any = self._generate(messages).generations[0].message
            yield ChatGenerationChunk(message=AIMessageChunk(reply.content, tool_calls=reply.tool_calls))


def answer(agent: Any, code: str, config: Any = None) -> str:
    return str(agent.invoke({"messages": code}, config)["messages"][-1].text)


def sandcell(*words: str, typed: str = "") -> str:
    """The command line, in this process, with `Relay` for a model and a yes to each question."""
    with (
        mock.patch.object(loading, "load_model", lambda *_, **__: Relay()),
        mock.patch.object(commands, "has_terminal", lambda: True),
        mock.patch.object(approval, "confirm", lambda _: True),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode()))),
        contextlib.redirect_stdout(out := io.StringIO()),
        contextlib.redirect_stderr(out),
    ):
        status = main([*words, *(["--model", "relay"] if words[0] in ("ask", "chat") else [])])
    check(f"{out.getvalue()} status {status}", " status 0")
    return out.getvalue()


@contextlib.contextmanager
def each_line_measured(names: dict[str, str]) -> Iterator[None]:
    run_line = commands.ChatCommands.run_line

    def timing(self: commands.ChatCommands, line: str) -> bool:
        with measured(names[line]) if line in names else contextlib.nullcontext():
            return run_line(self, line)

    with mock.patch.object(commands.ChatCommands, "run_line", timing):
        yield


def small_files(count: int) -> Path:
    for number in range(count):
        (path := Path(f"tree/{number // 100}/{number}.txt")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"note {number}\n" + "needle\n" * (number % 10 == 0))
    return Path("tree").absolute()


def files(count: int, backend: str) -> None:
    """10,000 small files"""
    tree, counting = small_files(count), "import glob; len(glob.glob('tree/*/*'))"
    with measured("the agent: share them, and one question"):
        check(answer(create_sandbox_agent(Relay(), backend=backend, files=[tree]), counting), str(count))
    agent = create_sandbox_agent(Relay(), backend=backend, files=[tree], checkpointer=InMemorySaver())
    for name in "the same with a thread_id, which saves them", "its next question":
        with measured(name):
            check(answer(agent, counting, THREAD), str(count))
    with measured("`ask`, which makes them and saves them in the output folder"):
        sandcell("ask", f"for n in range({count}): open(f'{{n}}.txt', 'w').write('x')", "--backend", backend)
    check(len(list(Path("sandcell-output").iterdir())), count)
    change = "import glob; _ = [open(p, 'a').write('more') for p in glob.glob('tree/*/*0.txt')]"
    lines = {change: "`chat`: a question that changes a tenth", "/diff": "/diff", "/apply": "/apply"}
    with each_line_measured(lines | {"/undo": "/undo"}):
        said = sandcell("chat", "--backend", backend, "-f", "tree", typed="\n".join([*lines, "1", "/undo"]))
    check(said, f"Applied {count // 10:,} of")
    with measured("`chat --resume`"):
        check(sandcell("chat", "--backend", backend, "--resume", typed="/files"), f"{count:,} in all")


def deep(count: int, backend: str) -> None:
    """deepagents, with 10,000 small files"""
    tree = small_files(count)
    with SandcellBackend(backend=backend, files=[tree]) as ours:
        theirs = LocalShellBackend(tree.parent, virtual_mode=False, inherit_env=True)
        for who, root, by in (ours, ours.sandbox.workspace, ""), (theirs, str(tree.parent), PEER):
            new = [(f"{root}/new/{number}.txt", b"%d" % number) for number in range(count)]
            with measured(f"glob{by}"):
                check(len(who.glob("**/*.txt", f"{root}/tree").matches), count)
            with measured(f"grep{by}"):
                check(len(who.grep("needle", f"{root}/tree").matches), count // 10)
            with measured(f"upload_files{by}"):
                check({each.error for each in who.upload_files(new)}, {None})
            with measured(f"download_files{by}"):
                check([(each.path, each.content) for each in who.download_files([p for p, _ in new])], new)
            with measured(f"ls{by}"):
                check(len(who.ls(f"{root}/new").entries), count)
            with measured(f"read, then edit, each tenth file{by}"):
                for path, data in new[::10]:
                    check(who.read(path).file_data["content"], data.decode())
                    check(who.edit(path, data.decode(), "edited").occurrences, 1)
            with measured(f"execute `cat` on each hundredth{by}"):
                for path, _ in new[::100]:
                    check(who.execute(f"cat {path}").output, "edited")


def prints(count: int, backend: str) -> None:
    """A print of 100 MB"""
    code = f"_ = [print('x' * 9_999) for _ in range({count})]; print('end')"
    with Sandbox(backend) as box:
        agent = create_sandbox_agent(Relay(), sandbox=box)
        with measured("the agent"):
            check(answer(agent, code), "end")
        with measured("the agent, async"):
            check(asyncio.run(agent.ainvoke({"messages": code}))["messages"][-1].text, "end")
        for tool, by in (PythonREPLTool(sandbox=box), ""), (their_tools.PythonREPLTool(), PEER):
            with measured(f"PythonREPLTool{by}"):
                check(tool.run(code)[-100:], "end")
    with measured("`ask`"):
        check(sandcell("ask", code, "--backend", backend), "│ end")


def calls(count: int, backend: str) -> None:
    """10,000 calls"""

    def double(number: int) -> int:
        """Twice the number."""
        return number * 2

    code, total = f"sum(double(n) for n in range({count}))", str(count * (count - 1))
    with Sandbox(backend, functions=[double], limits=Limits(function_calls=count)) as box:
        agent = create_sandbox_agent(Relay(), sandbox=box)
        with measured("of a host function, in one step"):
            check(answer(agent, code), total)
        with measured("the same, async"):
            check(asyncio.run(agent.ainvoke({"messages": code}))["messages"][-1].text, total)
        for tool, by in (PythonAstREPLTool(sandbox=box), ""), (their_tools.PythonAstREPLTool(), PEER):
            with measured(f"a tenth as many of PythonAstREPLTool{by}"):
                for number in range(count // 10):
                    check(str(tool.run(f"import math; {number} * 2")), str(number * 2))
        for tool, by in (ShellTool(sandbox=box), ""), (community.ShellTool(), PEER):
            with measured(f"a hundredth as many of ShellTool{by}"), contextlib.redirect_stdout(io.StringIO()):
                for number in range(count // 100):
                    check(tool.run(f"expr {number} + 1"), str(number + 1))


def frames(count: int, backend: str) -> None:
    """A frame of a million rows"""
    numbers = np.arange(count * 100)
    frame = pd.DataFrame(
        {
            "order": numbers,
            "price": numbers * 0.25,
            "customer": [f"customer {number % 50_021}" for number in numbers],
            "shop": pd.Categorical.from_codes(numbers % 3, ["north", "south", "web"]),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(numbers, "s"),
            "items": pd.array(numbers % 7, "Int64"),
        }
    )
    code = "int(df.groupby('shop', observed=True)['items'].sum().max())"
    most = str(frame.groupby("shop", observed=True)["items"].sum().max())
    for make, model, options, by in (
        (create_pandas_dataframe_agent, Relay(), {"backend": backend}, ""),
        (
            their_agents.create_pandas_dataframe_agent,
            Relay(tool="python_repl_ast", argument="query"),
            {},
            PEER,
        ),
    ):
        with measured(f"make the pandas agent{by}"):
            agent = make(model, frame, "tool-calling", allow_dangerous_code=True, **options)
        with measured(f"ask it for a sum by group{by}"):
            check(agent.invoke(code)["output"], most)
    frame.to_csv("orders.csv", index=False)
    with measured("`ask` on its CSV file: the briefing, and a count"):
        said = sandcell("ask", "sum(1 for _ in open('orders.csv'))", "-f", "orders.csv", "--backend", backend)
    check(said, str(len(frame) + 1))


def chats(count: int, backend: str) -> None:
    """A chat of 200 questions"""
    turns = count // 50
    questions = "".join(f"import math; x = {number}; print('row ' * 50, x)\n" for number in range(turns))
    lines = {"x + 1": "one more question", "/export": "/export", "/undo": "/undo"}
    with measured("all of them"):
        check(sandcell("chat", "--backend", backend, typed=questions), f"row  {turns - 1}")
    with measured("`chat --resume`"):
        check(sandcell("chat", "--backend", backend, "--resume", typed="/python x"), f"│ {turns - 1}")
    with each_line_measured(lines):
        check(sandcell("chat", "--backend", backend, "--resume", typed="\n".join(lines)), f"│ {turns}")


def threads(count: int, backend: str) -> None:
    """100 conversations in one middleware"""
    sandboxes = SandboxMiddleware(backend=backend)
    agent = create_agent(Relay(), middleware=[sandboxes], checkpointer=InMemorySaver())

    async def ask_all(code: str) -> list[str]:
        asked = [
            agent.ainvoke({"messages": code.format(n)}, {"configurable": {"thread_id": n}})
            for n in range(count // 100)
        ]
        return [state["messages"][-1].text for state in await asyncio.gather(*asked)]

    for name, code in (
        ("a first question of each, all at once", "import math; x = {}; x"),
        ("a second", "import math; x"),
    ):
        with measured(name):
            check(asyncio.run(ask_all(code)), list(map(str, range(count // 100))))
    with measured("close them"):
        sandboxes.close()


def replies(count: int, backend: str) -> None:
    """A reply of 20,000 tokens"""
    prose = "".join(
        f"Item {n:05} is **as expected**, at 3.5 kg.\n" + "\n" * (n % 5 == 4) for n in range(count // 5)
    )
    with Sandbox(backend) as box:
        for name, speech in ("prose", prose), ("after reasoning", f"<think>{prose}</think>Done."):
            agent = create_sandbox_agent(Relay(speech=speech), sandbox=box, context_tokens=200_000)
            with measured(f"`run_turn`: {name}"):
                events = list(run_turn(agent, "Report."))
            check(Answer("".join(event.text for event in events if isinstance(event, Text))), events[-1])
    for name, text in (
        ("prose", prose),
        ("one code block", f"```\n{prose}```"),
        ("one list", prose.replace("I", "- I")),
    ):
        view = TurnView(PlainConsole(out := io.StringIO()), markdown=True)
        with measured(f"drawn as Markdown: {name}"):
            for piece in re.findall(".{1,4}", text, re.DOTALL):
                view.prose(piece)
            view.end_line()
        check(out.getvalue().count("kg"), count // 5)


def apart(job: Callable[[int, str], None], count: int, backend: str) -> dict[str, tuple[float, float]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        warnings.catch_warnings(action="ignore"),
    ):
        os.environ["XDG_STATE_HOME"], tempfile.tempdir = f"{folder}/state", folder
        job(count, backend)
    return _measured


def report(job: Callable[[int, str], None], backend: str) -> None:
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        tenth, whole = (pool.apply(apart, (job, count, backend)) for count in (1000, 10_000))
    print(f"\n### {job.__doc__}, on {backend}\n")
    print("| | ms for a tenth | ms | × a tenth | × the peer | host MB for a tenth | host MB |")
    print("| --- " * 7 + "|")
    for name, (seconds, megabytes) in whole.items():
        if not name.endswith(PEER):
            peer = f"{seconds / whole[name + PEER][0]:.3g}" if name + PEER in whole else ""
            times = f"{tenth[name][0] * 1000:,.0f} | {seconds * 1000:,.0f} | {seconds / tenth[name][0]:.1f}"
            print(f"| {name} | {times} | {peer} | {tenth[name][1]:.0f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    jobs = by_name(files, deep, prints, calls, frames, chats, threads, replies)
    chosen = argument_parser(__doc__, parts=jobs, backend=True).parse_args()
    for each in chosen.only:
        report(jobs[each], chosen.backend)
