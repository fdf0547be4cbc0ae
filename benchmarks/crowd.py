"""`sandcell serve` under round after round of clients, on every front, of which some are killed.

python benchmarks/crowd.py [--backend NAME] [--clients 200] [--rounds 12]
                           [--fronts sandbox named http jupyter mcp]

It fails on a wrong result, a session left awake, or memory that grows. Last, the server itself is killed.
"""

import contextlib
import http.client
import multiprocessing
import random
import secrets
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier

from fronts import McpSession
from http_session import HttpSession
from jupyter_server import Address, Kernel, sandcell_server
from killed_server import kill_midway
from measure import argument_parser

from sandbox import Sandbox

CLIENTS_A_PROCESS, CALLS_A_CLIENT = 10, 20
KILLED_EVERY = 5  # one process in so many
MAX_GROWTH = 0.02  # from the middle third of the rounds to the last third; the first only warms up
# So that the killed clients' sessions go to sleep within the round, and expire within the next two.
BRIEF = ["--idle-seconds", "8", "--keep-hours", str(30 / 3600)]


@contextlib.contextmanager
def opened(server: Address, front: str) -> Iterator[Callable[[str], str]]:
    """Gives a function from a snippet to its output and its value."""
    if front in ("sandbox", "named"):
        name = secrets.token_hex(8) if front == "named" else None
        with Sandbox(url=f"http://127.0.0.1:{server.port}", token=server.token, name=name) as box:

            def run(code: str) -> str:
                heard: list[str] = []
                result = box.python(code, on_output=heard.append)
                return result.stdout + (result.value or "") if result.stdout == "".join(heard) else "garbled"

            yield run
            box.delete()
    elif front == "http":
        with HttpSession(server, uses_keys=True) as over_http:
            yield over_http.run
    else:
        with Kernel(server) if front == "jupyter" else McpSession(server) as session:
            yield session.run


def client(server: Address, front: str, all_open: Barrier, doom: threading.Barrier | None) -> Counter[str]:
    """Every result holds this client's own secret and its own count, so a crossed or repeated one shows."""
    tally: Counter[str] = Counter()
    secret = secrets.token_hex(8)
    with opened(server, front) as run:
        run(f"secret, n = {secret!r}, 0\nwith open('mine', 'w') as file: file.write(secret)")
        all_open.wait(300)
        for n in range(1, CALLS_A_CLIENT + 1):
            if doom and n == CALLS_A_CLIENT // 4:
                threading.Timer(2, doom.wait).start()
                run("import time; time.sleep(20)")
            got = run("import math; n += 1; print(secret, n); open('mine').read()")
            tally["right" if got == f"{secret} {n}\n{secret!r}" else "wrong"] += 1
            time.sleep(random.random() * 0.02)
    return tally


def clients(
    server: Address, fronts: list[str], all_open: Barrier, is_doomed: bool, report: Connection
) -> None:
    doom = threading.Barrier(CLIENTS_A_PROCESS, action=lambda: report.send(Counter(killed=CLIENTS_A_PROCESS)))
    with ThreadPoolExecutor(CLIENTS_A_PROCESS) as threads:
        work = [
            threads.submit(client, server, fronts[index % len(fronts)], all_open, doom if is_doomed else None)
            for index in range(CLIENTS_A_PROCESS)
        ]
        tally: Counter[str] = Counter()
        for each in work:
            if error := each.exception():
                print(repr(error), file=sys.stderr)
            tally += Counter(failed=1) if error else each.result()
        report.send(tally)


def metric(server: Address, sign: str) -> float:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {server.token}"})
        lines = connection.getresponse().read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if sign in line and line[0] != "#")


def megabytes(server: Address) -> float:
    return metric(server, "resident_memory") / 2**20


def one_round(server: Address, count: int, fronts: list[str]) -> tuple[Counter[str], float]:
    """What the clients found, and the server's memory while they were at work."""
    forks, groups = multiprocessing.get_context("fork"), count // CLIENTS_A_PROCESS
    all_open, running = forks.Barrier(groups * CLIENTS_A_PROCESS), []
    for index in range(groups):
        ours, theirs = forks.Pipe(duplex=False)
        is_doomed = index % KILLED_EVERY == 0
        (process := forks.Process(target=clients, args=(server, fronts, all_open, is_doomed, theirs))).start()
        theirs.close()
        running.append((is_doomed, process, ours))
    tally, highest = Counter[str](), 0.0
    for _, process, ours in sorted(running, key=lambda each: not each[0]):  # the doomed first
        while not ours.poll(0.5):
            highest = max(highest, megabytes(server))
        tally += ours.recv()
        process.kill()
        process.join()
    return tally, highest


def crowd(server: Address, count: int, rounds: int, fronts: list[str]) -> bool:
    print(f"\n### {count} clients at once, one in {KILLED_EVERY} killed mid-call\n")
    print("| round | right | wrong | failed | killed | s | left awake | descriptors | MB during | MB after |")
    print("| --- " * 10 + "|")
    is_sound, memory = True, {"during": [], "after": []}
    for number in range(1, rounds + 1):
        began = time.monotonic()
        tally, during = one_round(server, count, fronts)
        seconds, deadline = time.monotonic() - began, time.monotonic() + 45
        while (awake := metric(server, 'state="awake"')) and time.monotonic() < deadline:
            time.sleep(0.2)
        memory["during"].append(during)
        memory["after"].append(after := megabytes(server))
        row = [number, *(tally[name] for name in ("right", "wrong", "failed", "killed")), f"{seconds:.1f}"]
        row += [f"{awake:.0f}", f"{metric(server, 'open_fds'):.0f}", f"{during:.1f}", f"{after:.1f}"]
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
        is_sound &= not (tally["wrong"] or tally["failed"] or awake)
    if not (third := rounds // 3):
        print("\nThe growth of memory is not judged, as that takes 3 rounds.")
        return is_sound
    for when, figures in memory.items():
        middle, last = statistics.mean(figures[-2 * third : -third]), statistics.mean(figures[-third:])
        print(f"\nMemory {when} a round: {middle:.1f} MB in the middle third, and {last:.1f} MB in the last.")
        is_sound &= last <= middle * (1 + MAX_GROWTH)
    return is_sound


def main() -> int:
    fronts = ["sandbox", "named", "http", "jupyter", "mcp"]
    parser = argument_parser(__doc__, backend=True)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--fronts", nargs="+", choices=fronts, default=fronts)
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.clients < CLIENTS_A_PROCESS:
        parser.error(f"it needs at least one round and {CLIENTS_A_PROCESS} clients")
    with sandcell_server(arguments.backend, *BRIEF) as server:
        is_sound = crowd(server, arguments.clients, arguments.rounds, arguments.fronts)
    is_sound &= kill_midway(arguments.backend, arguments.clients)
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
