"""What does each part of the agent gain? Runs one set-up of it on the tasks. See docs/harness.md."""

import argparse
import contextlib
import json
import logging
import logging.handlers
import time
from pathlib import Path
from typing import Any
from unittest import mock

import other_ways
import tasks
import wtq
from kept_replies import KeptReplies
from langchain_core.language_models import BaseChatModel

from sandbox import Limits, Sandbox
from sandbox.agent import create_sandbox_agent, load_model
from sandbox.agent.prompting import mentions, prompt
from sandbox.agent.tries import sampling

OWN_SUITES = {"data": tasks.reported, "chinese": tasks.in_chinese}


def without_mentions() -> list[Any]:
    """Returns the patches that take the cells that a question names out of it, and out of the examples."""
    examples = [(question.rpartition("\n\n")[2], *rest) for question, *rest in prompt._WITH_PANDAS]
    return [
        mock.patch.object(mentions, "note", return_value=""),
        mock.patch.object(prompt, "_WITH_PANDAS", examples),
    ]


def attempt(model: BaseChatModel, task: tasks.Task, tries: int) -> dict[str, Any]:
    log = logging.handlers.BufferingHandler(10_000)
    logger = logging.getLogger("sandcell")
    started = time.perf_counter()
    # A busy machine must not turn into timeouts.
    with (
        mock.patch.object(logger, "handlers", [log]),
        Sandbox("bubblewrap", limits=Limits(output_chars=2000, timeout=300)) as box,
    ):
        logger.setLevel(logging.DEBUG)
        for name, text in task.files.items():
            box.write_file(name, text.encode())
        agent = create_sandbox_agent(model, protocol="text", sandbox=box, max_steps=tasks.STEPS, tries=tries)
        messages = agent.invoke({"messages": task.question})["messages"]
    answer = "" if messages[-1].response_metadata.get("incomplete") == "step_limit" else messages[-1].text
    outcome = messages[-1].response_metadata.get("tries", {})
    used = [outcome["usage"]] if outcome else [m.usage_metadata for m in messages if m.type == "ai"]
    return {
        "task": task.id,
        "answer": answer,
        "right": task.is_right(answer),
        "reply_tokens": sum(each["output_tokens"] for each in used if each),
        "seconds": round(time.perf_counter() - started, 2),
        "tries": outcome,
        "answers": [record.args[1] for record in log.buffer if record.msg.startswith("Try %d answered")],
        "log": [m.text + "".join(str(c["args"]) for c in getattr(m, "tool_calls", [])) for m in messages],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suite", choices=["tune", "report", *OWN_SUITES], help="a half of the table questions, or our tasks"
    )
    parser.add_argument("folder", type=Path, help="holds questions.jsonl")
    parser.add_argument("results", type=Path, help="a JSON Lines file; tasks that it holds are not run again")
    parser.add_argument("--first", type=int, help="run only so many tasks")
    parser.add_argument("--tries", type=int, default=1)
    parser.add_argument("--temperature", type=float, help="of the later tries")
    parser.add_argument("--way", choices=["sql", "reading"], help="in place of pandas; see other_ways.py")
    parser.add_argument("--without-mentions", action="store_true")
    parser.add_argument("--url", help="an OpenAI-compatible server, in place of the embedded model")
    parser.add_argument("--replies", type=Path, help="keeps the embedded model's replies for other set-ups")
    options = parser.parse_args()
    own = OWN_SUITES.get(options.suite)
    listed = own() if own else wtq.load(options.folder, options.suite)

    model: Any
    if options.url:
        model = load_model("smollm2", base_url=options.url, api_key="none")
        model.extra_body = {"temperature": 0, "max_tokens": tasks.REPLY_TOKENS}
        model.profile = {"tool_calling": False, "max_input_tokens": 8192}
    else:
        model = load_model("local")
        model.max_tokens = tasks.REPLY_TOKENS
    patches = without_mentions() if options.without_mentions else []
    if options.way == "sql":
        patches += other_ways.in_sql()
    if options.way == "reading":
        listed = [task for task in listed if len(task.files[wtq.TABLE]) <= other_ways.SMALL_TABLE_CHARS]
    if options.temperature:
        patches.append(mock.patch.object(sampling, "LATER_TEMPERATURE", options.temperature))
    kept = KeptReplies(options.replies) if options.replies else None

    with options.results.open("a+", encoding="utf-8") as results, contextlib.ExitStack() as patched:
        for patch in patches:
            patched.enter_context(patch)
        results.seek(0)
        done = {json.loads(line)["task"] for line in results}
        for task in listed[: options.first]:
            if task.id not in done:
                with kept.in_use() if kept else contextlib.nullcontext():
                    if options.way == "reading":
                        record = other_ways.by_reading(model, task)
                    else:
                        record = attempt(model, task, options.tries)
                print(json.dumps(record, ensure_ascii=False), file=results, flush=True)


if __name__ == "__main__":
    main()
