"""Sandcell and its peers around one model. Each runs the model's code in the sandbox that it is given."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
from langchain_core.tools import Tool
from langchain_experimental.agents.agent_toolkits import create_pandas_dataframe_agent, create_python_agent
from langchain_experimental.tools.python.tool import PythonREPLTool, sanitize_input
from langchain_openai import ChatOpenAI
from smolagents import CodeAgent, OpenAIModel
from tasks import REPLY_TOKENS, STEPS

from sandbox import Result, Sandbox
from sandbox.agent import create_sandbox_agent, load_model
from sandbox.agent.integrations.smolagents import SandcellExecutor
from sandbox.agent.prompting import briefing, mentions


@dataclass
class Meter:
    """Counts what passes between a harness and the server, the same way for all."""

    replies: int = 0
    prompt_tokens: int = 0
    reply_tokens: int = 0

    def attach(self, client: Any) -> None:
        send, conversation = client.post, uuid.uuid4().hex

        def post(path: str, *, body: dict[str, Any], **options: Any) -> Any:
            body.update(temperature=0, max_tokens=REPLY_TOKENS, user=conversation)
            response = send(path, body=body, **options)
            usage = (response.parse() if hasattr(response, "http_response") else response).usage
            self.replies += 1
            self.prompt_tokens += usage.prompt_tokens
            self.reply_tokens += usage.completion_tokens
            return response

        client.chat.completions._post = post


def sandcell(question: str, box: Sandbox, url: str, meter: Meter) -> tuple[str, list[str]]:
    model: Any = load_model("smollm2", base_url=url, api_key="none")
    model.root_client.timeout = None
    meter.attach(model.root_client)
    agent = create_sandbox_agent(model, protocol="text", sandbox=box, max_steps=STEPS)
    messages = agent.invoke({"messages": [("user", question)]})["messages"]
    log = [m.text + "".join(str(call["args"]) for call in getattr(m, "tool_calls", [])) for m in messages[1:]]
    return "" if messages[-1].response_metadata.get("incomplete") == "step_limit" else messages[-1].text, log


def langchain_experimental(question: str, box: Sandbox, url: str, meter: Meter) -> tuple[str, list[str]]:
    def run(code: str) -> str:  # like the original, it returns what was printed, or the exception
        result = box.python(sanitize_input(code))
        return result.stdout if result.ok else _exception(result)

    original = PythonREPLTool()
    tool = Tool(original.name, run, original.description)
    options = {"max_iterations": STEPS + 1, "handle_parsing_errors": True, "return_intermediate_steps": True}
    return _ask(create_python_agent(_chat_model(url, meter), tool, agent_executor_kwargs=options), question)


def pandas_agent(question: str, box: Sandbox, url: str, meter: Meter) -> tuple[str, list[str]]:
    def run(
        code: str,
    ) -> str:  # like the original, it returns the last value, what was printed, or the exception
        result = box.python(sanitize_input(code))
        return (result.value or result.stdout) if result.ok else _exception(result)

    preview = _preview(box, question)
    (load,) = re.findall(r"Load it with: (.*)", preview)
    box.python(f"import pandas as pd\n{load}")
    agent = create_pandas_dataframe_agent(
        _chat_model(url, meter),
        pd.DataFrame(),
        include_df_in_prompt=False,
        allow_dangerous_code=True,
        max_iterations=STEPS + 1,
        return_intermediate_steps=True,
        agent_executor_kwargs={"handle_parsing_errors": True},
    )
    (original,) = agent.tools  # which would run the code on the host
    agent.tools = [Tool(original.name, run, original.description)]
    return _ask(agent, f"{preview}\n\n{question}")


def _preview(box: Sandbox, question: str) -> str:
    """All that Sandcell tells its model of the table."""
    return "\n".join(filter(None, [briefing.files(box, box.packages()), mentions.note(box, question)]))


def _chat_model(url: str, meter: Meter) -> ChatOpenAI:
    model = ChatOpenAI(model="smollm2", base_url=url, api_key="none", timeout=None, disable_streaming=True)
    meter.attach(model.root_client)
    return model


def _ask(executor: Any, question: str) -> tuple[str, list[str]]:
    outcome = executor.invoke({"input": question})
    answer = "" if outcome["output"].startswith("Agent stopped due to") else outcome["output"]
    return answer, [f"{action.log}\n-> {seen}" for action, seen in outcome["intermediate_steps"]]


def smolagents(question: str, box: Sandbox, url: str, meter: Meter) -> tuple[str, list[str]]:
    model = OpenAIModel(
        "smollm2", url, "none", client_kwargs={"timeout": None}, flatten_messages_as_text=True
    )
    meter.attach(model.client)
    agent = CodeAgent(
        [],
        model,
        executor=SandcellExecutor(box),
        additional_authorized_imports=["*"],
        max_steps=STEPS,
        verbosity_level=-1,
    )
    answer = str(agent.run(question))
    return answer, [f"{s.model_output}\n-> {s.observations or s.error}" for s in agent.memory.steps[1:]]


def smolagents_with_preview(question: str, box: Sandbox, url: str, meter: Meter) -> tuple[str, list[str]]:
    return smolagents(f"{_preview(box, question)}\n\n{question}", box, url, meter)


def _exception(result: Result) -> str:
    return (result.error or "").strip().rpartition("\n")[2]


Harness = Callable[[str, Sandbox, str, Meter], tuple[str, list[str]]]
HARNESSES: dict[str, dict[str, Harness]] = {
    "wtq": {
        "sandcell": sandcell,
        "smolagents": smolagents_with_preview,
        "langchain-experimental": pandas_agent,
    },
    "gsm8k": {
        "sandcell": sandcell,
        "smolagents": smolagents,
        "langchain-experimental": langchain_experimental,
    },
}
