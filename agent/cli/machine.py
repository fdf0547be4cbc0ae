"""The commands that look after an installation: `build`, `doctor`, `verify`, `mcp` and `--version`."""

from argparse import Namespace
from dataclasses import asdict

from sandbox.backends import NAMES, probe
from sandbox.text import printable

from .report import note, print_json
from .workspace import boundary_options, sandbox_options


def version(arguments: Namespace) -> int:
    from importlib import metadata

    print("sandcell", metadata.version("sandcell"))
    return 0


def build(arguments: Namespace) -> int:
    from sandbox.backends.image import build_image

    def progress(line: str) -> None:
        print(printable(line.rstrip()), flush=True)

    note(f"built {build_image(arguments.image, arguments.base_image, arguments.network, progress)}")
    return 0


def doctor(arguments: Namespace) -> int:
    problems = {name: probe(name, image=arguments.image) for name in NAMES}
    chosen = next((name for name, problem in problems.items() if problem is None), None)
    if arguments.json:
        backends = {
            name: {"works": problem is None, "problem": problem} for name, problem in problems.items()
        }
        print_json({"auto": chosen, "backends": backends})
    else:
        for name, problem in problems.items():
            print(f"{name:<11} {printable(f'unavailable: {problem}') if problem else 'works'}")
        print(f"\n--backend auto chooses {chosen}." if chosen else "\nNo backend works yet.")
    return 0 if chosen else 1


def verify(arguments: Namespace) -> int:
    from sandbox import Sandbox
    from sandbox.verify import run_checks

    options = boundary_options(arguments)
    with Sandbox(**options) as box:  # Settles `auto` once, and fails early if nothing can start.
        options["backend"] = box.backend
    note(f"checking the {box.backend} backend")
    outcomes = []
    for outcome in run_checks(**options):
        outcomes.append(outcome)
        if not arguments.json:
            row = f"{'pass' if outcome.passed else 'FAIL'}  {outcome.name:<24} {outcome.promise}"
            print(printable(row if outcome.passed else f"{row}\n      {outcome.detail}"), flush=True)
    passed = sum(outcome.passed for outcome in outcomes)
    if arguments.json:
        checks = [asdict(outcome) for outcome in outcomes]
        print_json({"backend": box.backend, "passed": passed == len(outcomes), "checks": checks})
    else:
        print(f"\n{passed} of {len(outcomes)} checks passed on {box.backend}.")
    return 0 if passed == len(outcomes) else 1


def mcp(arguments: Namespace) -> int:
    from ..integrations.mcp import serve

    serve(**sandbox_options(arguments))
    return 0
