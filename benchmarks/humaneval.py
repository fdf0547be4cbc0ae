"""Runs OpenAI's HumanEval reference solutions, with their tests, on each backend."""

import gzip
import json
from pathlib import Path

from measure import argument_parser

from sandbox import Sandbox
from sandbox.backends import NAMES

if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="holds HumanEval.jsonl.gz")
    with gzip.open(parser.parse_args().folder / "HumanEval.jsonl.gz", "rt", encoding="utf-8") as file:
        tasks = [json.loads(line) for line in file]
    failures = 0
    for backend in NAMES:
        passed = 0
        with Sandbox(backend) as box:
            for task in tasks:
                box.reset()
                result = box.python(
                    "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})".format(**task)
                )
                passed += result.ok
                if not result.ok:
                    print(task["task_id"], result.observation)
        print(f"{backend}: {passed} of {len(tasks)}")
        failures += len(tasks) - passed
    raise SystemExit(failures > 0)
