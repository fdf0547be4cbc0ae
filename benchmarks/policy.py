"""How much of NL2Bash (Lin et al., MIT) the default policy allows, and how fast it decides.

    python benchmarks/policy.py FOLDER [--sample 40]

FOLDER holds commands.txt, one command a line. The commands are only checked, never run.
"""

import random
import re
import shlex
import statistics
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from measure import Stopwatch, argument_parser

from sandbox.policy import Policy


def microseconds(function: Callable[[str], object], command: str) -> float:
    # shlex raises on an open quote
    with Stopwatch() as watch, suppress(ValueError if function is shlex.split else ()):
        function(command)
    return watch.milliseconds * 1000


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, default=0, help="print this many allowed and refused commands")
    arguments = parser.parse_args()
    commands = (arguments.folder / "commands.txt").read_text(encoding="utf-8").splitlines()

    policy = Policy()
    verdicts = {command: policy.check(command) for command in commands}
    allowed = [command for command in commands if verdicts[command].allowed]
    refused = [command for command in commands if not verdicts[command].allowed]
    print(f"allowed: {len(allowed)} of {len(commands)} ({len(allowed) / len(commands):.1%})")

    times = [(microseconds(policy.check, line), microseconds(shlex.split, line)) for line in commands]
    ours, peer = (statistics.median(column) for column in zip(*times, strict=True))
    print(
        f"median check: {ours:.0f} us, {ours / peer:.1f} times shlex.split ({peer:.0f} us), which only splits"
    )

    kinds = Counter(
        re.sub(r"`+.*?`+(?=[ .,:]|$)", "_", verdicts[line].reason).split(". ")[0] for line in refused
    )
    for kind, count in kinds.most_common(12):
        print(f"{count:6}  {kind}")

    chance = random.Random(0)
    for command in chance.sample(allowed, min(arguments.sample, len(allowed))):
        print(f"ALLOWED {command}")
    for command in chance.sample(refused, min(arguments.sample, len(refused))):
        print(f"REFUSED {command}\n        {verdicts[command].reason.split('. ')[0]}")


if __name__ == "__main__":
    main()
