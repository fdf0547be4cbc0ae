"""Does the harness help? The same model and limits through Sandcell and two peers. See docs/harness.md."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tasks
import wtq
from harnesses import HARNESSES, Meter

from sandbox import Limits, Sandbox


def attempt(suite: str, harness: str, task: tasks.Task, url: str) -> dict[str, Any]:
    meter = Meter()
    # A busy machine must not turn into timeouts.
    with Sandbox("bubblewrap", limits=Limits(output_chars=2000, timeout=300)) as box:
        for name, text in task.files.items():
            box.write_file(name, text.encode())
        answer, log = HARNESSES[suite][harness](task.question, box, url, meter)
    return {"harness": harness, "task": task.id, "answer": answer, **asdict(meter), "log": log}


def report(records: list[dict[str, Any]], chosen: dict[str, tasks.Task]) -> None:
    kinds = dict.fromkeys(name.partition("-")[0] for name in chosen)
    headings = ["harness", *(f"right: {kind}" for kind in kinds), "replies", "prompt tokens", "reply tokens"]
    print("|", " | ".join(headings), "|\n" + "| --- " * len(headings) + "|")
    for harness in sorted({record["harness"] for record in records}):
        own = [record for record in records if record["harness"] == harness and record["task"] in chosen]
        parts = ([r for r in own if r["task"].startswith(kind)] for kind in kinds)
        right = [f"{sum(chosen[r['task']].is_right(r['answer']) for r in p)} of {len(p)}" for p in parts]
        totals = [f"{sum(r[key] for r in own):,}" for key in ("replies", "prompt_tokens", "reply_tokens")]
        print("|", " | ".join([harness, *right, *totals]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=HARNESSES, help="gsm8k includes the data and shell tasks")
    parser.add_argument("folder", type=Path, help="holds questions.jsonl (wtq) or train-200.jsonl (gsm8k)")
    parser.add_argument("results", type=Path, help="a JSON Lines file; tasks that it holds are not run again")
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1", help="the model's server")
    parser.add_argument("--harness", action="append", choices=HARNESSES["wtq"])
    parser.add_argument("--tuning", action="store_true", help="use the tasks that are kept for tuning")
    parser.add_argument("--first", type=int, help="run and count only so many tasks")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    if options.suite == "wtq":
        listed = wtq.load(options.folder, "tune" if options.tuning else "report")
    elif options.tuning:
        listed = tasks.for_tuning() + tasks.gsm8k(options.folder, range(100, 116))
    else:
        listed = tasks.reported() + tasks.gsm8k(options.folder, range(30))
    listed = listed[: options.first]

    with options.results.open("a+", encoding="utf-8") as results, ThreadPoolExecutor(options.jobs) as pool:
        results.seek(0)
        records = [json.loads(line) for line in results]
        done = {(record["harness"], record["task"]) for record in records}
        pending = [
            pool.submit(attempt, options.suite, harness, task, options.url)
            for harness in options.harness or HARNESSES[options.suite]
            for task in listed
            if (harness, task.id) not in done
        ]
        for future in as_completed(pending):
            if error := future.exception():
                print(f"Not recorded, so run again: {error!r}", flush=True)
                continue
            records.append(future.result())
            print(json.dumps(records[-1], ensure_ascii=False), file=results, flush=True)
    report(records, {task.id: task for task in listed})


if __name__ == "__main__":
    main()
