"""Does the harness help? The same model and limits through Sandcell and two peers. See docs/harness.md."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tasks
from harnesses import HARNESSES, Meter

from sandbox import Limits, Sandbox


def attempt(harness: str, task: tasks.Task, url: str) -> dict[str, Any]:
    meter = Meter()
    with Sandbox("bubblewrap", limits=Limits(output_chars=2000)) as box:
        for name, text in task.files.items():
            box.write_file(name, text.encode())
        answer, log = HARNESSES[harness](task.question, box, url, meter)
    return {"harness": harness, "task": task.id, "answer": answer, **asdict(meter), "log": log}


def report(records: list[dict[str, Any]], chosen: dict[str, tasks.Task]) -> None:
    print("| harness | right | GSM8K | data and shell | model replies | prompt tokens | reply tokens |")
    print("| --- " * 7 + "|")
    for harness in HARNESSES:
        if own := [record for record in records if record["harness"] == harness and record["task"] in chosen]:
            parts = (
                own,
                [r for r in own if "gsm8k" in r["task"]],
                [r for r in own if "gsm8k" not in r["task"]],
            )
            right = [
                f"{sum(chosen[r['task']].is_right(r['answer']) for r in part)} of {len(part)}"
                for part in parts
            ]
            totals = [f"{sum(r[key] for r in own):,}" for key in ("replies", "prompt_tokens", "reply_tokens")]
            print("|", " | ".join([harness, *right, *totals]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train-200.jsonl")
    parser.add_argument("results", type=Path, help="a JSON Lines file; tasks that it holds are not run again")
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1", help="the model's server")
    parser.add_argument("--harness", action="append", choices=HARNESSES)
    parser.add_argument("--tuning", action="store_true", help="use the tasks that are kept for tuning")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    if options.tuning:
        listed = tasks.for_tuning() + tasks.gsm8k(options.gsm8k, range(100, 116))
    else:
        listed = tasks.reported() + tasks.gsm8k(options.gsm8k, range(30))

    with options.results.open("a+", encoding="utf-8") as results, ThreadPoolExecutor(options.jobs) as pool:
        results.seek(0)
        records = [json.loads(line) for line in results]
        done = {(record["harness"], record["task"]) for record in records}
        pending = [
            (h, task) for h in options.harness or HARNESSES for task in listed if (h, task.id) not in done
        ]
        for future in as_completed([pool.submit(attempt, *each, options.url) for each in pending]):
            if error := future.exception():
                print(f"Not recorded, so run again: {error!r}", flush=True)
                continue
            records.append(future.result())
            print(json.dumps(records[-1], ensure_ascii=False), file=results, flush=True)
    report(records, {task.id: task for task in listed})


if __name__ == "__main__":
    main()
