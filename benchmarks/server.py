"""`sandcell serve` and its own client over loopback, beside a real Jupyter Server.

python benchmarks/server.py [--backend NAME]
"""

import contextlib
from collections.abc import Callable

from jupyter_server import Address, Kernel, jupyter_server, sandcell_server
from measure import (
    Samples,
    argument_parser,
    table,
    timed_snippet,
)

from sandbox import Sandbox

OURS, JUPYTER, QUICK = "Sandbox(url=)", "Jupyter Server", "Jupyter Server, quick ACKs"


def remote(server: Address) -> Sandbox:
    return Sandbox(url=f"http://127.0.0.1:{server.port}", token=server.token)


def stdout_of(box: Sandbox) -> Callable[[str], str]:
    return lambda code: box.python(code).stdout


def speed(server: Address, backend: str, sessions: int) -> None:
    with jupyter_server() as jupyter:
        with (
            remote(server) as box,
            Sandbox(backend) as local,
            Kernel(jupyter) as kernel,
            Kernel(jupyter, quick_acks=True) as quick,
        ):
            runs: dict[str, tuple[Callable[[str], str], int]] = {
                OURS: (stdout_of(box), 100),
                "Sandbox(), with no server": (stdout_of(local), 100),
                JUPYTER: (kernel.run, 10),
                QUICK: (quick.run, 50),
            }
            calls: Samples = {name: [] for name in runs}
            for turn in range(6):  # in turns, so that all meet the same noise; the first only warms up
                for name, (run, count) in runs.items():
                    times = [timed_snippet(run) for _ in range(count)]
                    calls[name] += times if turn else []
        table("A small call", calls, [JUPYTER, QUICK])

        starts: Samples = {OURS: [], JUPYTER: []}
        for _ in range(sessions):
            with contextlib.ExitStack() as stack:
                starts[JUPYTER].append(
                    timed_snippet(lambda code: stack.enter_context(Kernel(jupyter)).run(code))
                )
            for _ in range(10):
                with contextlib.ExitStack() as stack:
                    starts[OURS].append(
                        timed_snippet(lambda code: stack.enter_context(remote(server)).python(code).stdout)
                    )
        table("A new session, to its first result", starts, [JUPYTER])


def main() -> None:
    parser = argument_parser(__doc__, backend=True)
    parser.add_argument("--sessions", type=int, default=8, help="new kernels to time")
    arguments = parser.parse_args()
    with sandcell_server(arguments.backend) as server:
        speed(server, arguments.backend, arguments.sessions)


if __name__ == "__main__":
    main()
