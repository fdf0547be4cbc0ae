"""Measures what the agent adds to LangChain: a step, and `sandcell ask` up to its first request."""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from measure import (
    ANSWER,
    Samples,
    argument_parser,
    is_answer,
    table,
    timed,
)
from pydantic import Field

from sandbox import Sandbox
from sandbox import agent as ours  # its names load on first use
from sandbox.backends import NAMES

PEER, FLOOR = "create_agent", "create_agent, its tool calls a Sandbox"
WINDOW = 20  # steps


class InstantModel(BaseChatModel):
    """Asks for a snippet that prints n * 7 at step n, and notes the time of each request."""

    steps: int
    in_text: bool = False
    thinks: float = 0  # seconds
    asked_at: list[float] = Field(default_factory=list)
    replied_at: list[float] = Field(default_factory=list)

    @property
    def _llm_type(self) -> str:
        return "instant"

    def bind_tools(self, tools: Any, **settings: Any) -> Any:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])  # as every provider does

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        self.asked_at.append(time.perf_counter())
        if self.thinks:
            time.sleep(self.thinks)
        self.replied_at.append(time.perf_counter())
        step = len(self.asked_at)
        code = f"import math; print({step} * 7)"
        if step > self.steps:
            reply = AIMessage("Done.")
        elif self.in_text:
            reply = AIMessage(f"```python\n{code}\n```")
        else:
            reply = AIMessage("", tool_calls=[{"name": "python", "args": {"code": code}, "id": f"c{step}"}])
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return self._generate(messages)


def peer_tool(box: Sandbox | None) -> BaseTool:
    def python(code: str) -> str:
        """Run Python."""
        return box.python(code).stdout if box else str(int(code.partition("(")[2].split()[0]) * 7)

    async def apython(code: str) -> str:
        return (await box.apython(code)).stdout if box else python(code)

    return StructuredTool.from_function(python, apython)


def one_run(
    who: str, steps: int, threaded: bool, is_async: bool, backend: str, thinks: float = 0
) -> list[float]:
    """The milliseconds from each reply of the model's to the next request."""
    model = InstantModel(steps=steps, in_text=who == "text protocol", thinks=thinks)
    box = Sandbox(backend) if who == FLOOR else None
    saver = InMemorySaver() if threaded else None
    if who in (PEER, FLOOR):
        agent = create_agent(model, [peer_tool(box)], checkpointer=saver)
    elif who == "SandboxMiddleware":
        agent = create_agent(model, middleware=[ours.SandboxMiddleware(backend=backend)], checkpointer=saver)
    else:
        protocol = "text" if model.in_text else "native"
        agent = ours.create_sandbox_agent(
            model, protocol=protocol, max_steps=steps + 1, checkpointer=saver, backend=backend
        )
    arguments = {"messages": "Count in sevens."}, {"configurable": {"thread_id": "t"} if threaded else {}}
    state = asyncio.run(agent.ainvoke(*arguments)) if is_async else agent.invoke(*arguments)
    if box:
        box.close()
    results = [message.text.strip() for message in state["messages"] if isinstance(message, ToolMessage)]
    if results != [str(step * 7) for step in range(1, steps + 1)]:
        raise ValueError(f"A wrong result cannot be timed: {who} gave {results[:3]}")
    return [
        (after - before) * 1000 for before, after in zip(model.replied_at, model.asked_at[1:], strict=False)
    ]


def steps(backend: str) -> None:
    everyone = "native calls", "text protocol", "SandboxMiddleware", PEER, FLOOR
    # The peers get a process in which Sandcell has not registered its callback.
    with multiprocessing.get_context("spawn").Pool(1) as apart:

        def compare(title: str, count: int, turns: int, *how: Any) -> None:
            samples: Samples = {who: [] for who in everyone}
            for _, who in itertools.product(range(turns), everyone):  # a busy moment falls on all alike
                arguments = who, count, *how
                times = apart.apply(one_run, arguments) if who in (PEER, FLOOR) else one_run(*arguments)
                samples[who] += times[-WINDOW:]
            table(f"Steps {count - WINDOW + 1} to {count} on {backend}: {title}", samples, [PEER, FLOOR])

        for threaded, is_async in itertools.product([False, True], repeat=2):
            case = f"{'async' if is_async else 'sync'}, {'with' if threaded else 'no'} thread_id"
            compare(case, WINDOW + 1, 3, threaded, is_async, backend)
            compare(case, 200, 1, threaded, is_async, backend)
        compare("sync, with thread_id, beside the model's 30 ms", WINDOW + 1, 1, True, False, backend, 0.03)


class Answering(BaseHTTPRequestHandler):
    """A model's server that notes when each request has arrived, and what it held."""

    requests: list[tuple[float, str]] = []  # noqa: RUF012

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.requests.append((time.perf_counter(), body.decode()))
        choice = {"index": 0, "delta": {"role": "assistant", "content": "42"}, "finish_reason": "stop"}
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *args: Any) -> None:
        pass


def until_first_request(words: list[str], told: str) -> float:
    Answering.requests.clear()
    started = time.perf_counter()
    done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if done.stdout.strip() != "42" or told not in Answering.requests[0][1]:
        raise SystemExit(f"A wrong result cannot be timed: {done.stdout!r} {done.stderr!r}")
    return (Answering.requests[0][0] - started) * 1000


def until_imported(program: str) -> float:
    """Without the process's exit, which the first request does not wait for either."""
    words = [sys.executable, "-uc", f"{program}; print({ANSWER})"]
    with contextlib.ExitStack() as stack:

        def first_line() -> str:
            process = stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE, text=True))
            return process.stdout.readline()

        return timed(first_line, is_answer, program)


def ask(rounds: int) -> None:
    imports = "from langchain.agents import create_agent; from langchain_openai import ChatOpenAI"
    with HTTPServer(("127.0.0.1", 0), Answering) as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = (f"2024-01-{n % 28 + 1:02},Shop {n % 9},{n * 37 % 500}\n" for n in range(5000))
        (csv := Path(folder, "sales.csv")).write_text("date,shop,sold\n" + "".join(rows))
        command = [str(Path(sys.executable).with_name("sandcell")), "ask", "How much did Shop 3 sell?"]
        command += ["--model", "instant", "--base-url", f"http://127.0.0.1:{server.server_port}/v1"]
        samples: Samples = {}
        for _ in range(rounds):
            for name in NAMES:
                words = [*command, "--backend", name]
                samples.setdefault(name, []).append(until_first_request(words, "Shop 3"))
                with_file = until_first_request([*words, "--file", str(csv)], "pd.read_csv")
                samples.setdefault(f"{name}, with a CSV", []).append(with_file)
                samples.setdefault("the imports", []).append(until_imported(imports))
        server.shutdown()
    samples["the imports"] = samples.pop("the imports")
    table("`sandcell ask`, up to its first request", samples, ["the imports"])


if __name__ == "__main__":
    parser = argument_parser(__doc__, parts=["steps", "ask"], backend=True)
    parser.add_argument("--rounds", type=int, default=3, help="of `ask`")
    chosen = parser.parse_args()
    if "steps" in chosen.only:
        steps(chosen.backend)
    if "ask" in chosen.only:
        ask(chosen.rounds)
