"""Ways to answer a question on a table that the agent does not use, to see whether a vote would gain by them.

The examples are model-written.
"""

import time
from typing import Any
from unittest import mock

import tasks
import wtq
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from sandbox.agent.prompting import prompt

SMALL_TABLE_CHARS = 2000

# One for each of the agent's own examples, in their order.
_QUERIES = (
    'SELECT "Ferry" FROM df ORDER BY "Seats" DESC LIMIT 1',
    'SELECT sum("Seats") FROM df',
    'SELECT "Route" FROM df GROUP BY "Route" ORDER BY sum("Seats") DESC LIMIT 1',
    "SELECT count(*) FROM df WHERE \"Route\" LIKE '%Skye%'",
    'SELECT last("Ferry") FROM df WHERE "Route" = \'Uig to Harris\'',
    'SELECT a."Seats" - b."Seats" FROM df a, df b WHERE a."Ferry" = \'Tern\' AND b."Ferry" = \'Little Auk\'',
    'SELECT lead("Ferry") OVER () FROM df QUALIFY "Ferry" = \'Sea Puffin\'',
    'SELECT lag("Ferry") OVER () FROM df QUALIFY "Ferry" = \'Fulmar\'',
)
_FERRIES = """\
Ferry,Route,Built,Seats
Heron,Oban to Mull,1998,310
Tern,Uig to Harris,2011,450
Osprey,Oban to Mull,2019,620
Eider,Mallaig to Skye,1987,150
"""
_READ = (
    ("Which ferry has the most seats?", "Osprey"),
    ("How many ferries go to mull?", "2"),
    ("which one is listed before tern?", "Heron"),
    ("How many more seats has Tern than Heron?", "140"),
)


def in_sql() -> list[Any]:
    """Returns the patches that make the worked examples query the frame with DuckDB."""
    examples = [
        (question, f'import duckdb\nprint(duckdb.sql("""{query}""").fetchall()[0][0])', printed, answer)
        for (question, _, printed, answer), query in zip(prompt._WITH_PANDAS, _QUERIES, strict=True)
    ]
    return [mock.patch.object(prompt, "_WITH_PANDAS", examples)]


def by_reading(model: BaseChatModel, task: tasks.Task) -> dict[str, Any]:
    """Shows the model the whole table, and takes its answer with no code."""
    started = time.perf_counter()
    messages = [SystemMessage("Answer the question from the table. Give only the value.")]
    for index, (question, answer) in enumerate(_READ):
        messages += [HumanMessage(question if index else f"{_FERRIES}\n{question}"), AIMessage(answer)]
    reply = model.invoke([*messages, HumanMessage(f"{task.files[wtq.TABLE]}\n{task.question}")])
    return {
        "task": task.id,
        "answer": reply.text,
        "right": task.is_right(reply.text),
        "reply_tokens": reply.usage_metadata["output_tokens"],
        "seconds": round(time.perf_counter() - started, 2),
        "tries": {},
    }
