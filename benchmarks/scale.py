"""Holds many live sandboxes: what each costs in memory, whether they sleep, and what they leave behind."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from measure import LOCAL_BACKENDS, argument_parser
from resources import available_megabytes, children, held, megabytes, switches

from sandbox import Pool, Sandbox

IDLE_SECONDS = 5


def crowd(backend: str, size: int, preload: list[str]) -> int:
    """Prints a row of the table. Returns how many results were wrong."""
    free, own, started = available_megabytes(), megabytes([os.getpid()]), time.monotonic()
    imports = "".join(f"import {name}\n" for name in preload)

    def start(number: int) -> Sandbox:
        box = pool.take()
        box.python(f"{imports}def mine(): return {number}")
        return box

    with Pool(2, backend=backend, preload=preload, most=size) as pool, ThreadPoolExecutor(2) as threads:
        boxes = list(threads.map(start, range(size)))
        seconds = time.monotonic() - started
        time.sleep(2)
        pids = children()
        before = switches(pids), switches([os.getpid()])
        time.sleep(IDLE_SECONDS)
        woken = switches(pids) - before[0], switches([os.getpid()]) - before[1] - 1  # less our own sleep
        shares, fall = megabytes(pids) / size, (free - available_megabytes()) / size
        host, descriptors = (megabytes([os.getpid()]) - own) / size, held()["descriptors"] / size
        values = threads.map(lambda box: box.python("mine()").value, boxes)
        wrong = sum(value != str(number) for number, value in enumerate(values))
    print(
        f"| {' with '.join([backend, *preload])} | {size:,} | {seconds:.1f} | {shares:.2f} | {fall:.2f} "
        f"| {host * 1024:.0f} | {len(pids) / size:.1f} | {descriptors:.1f} "
        f"| {woken[0]} | {woken[1]} | {wrong} |",
        flush=True,
    )
    return wrong


if __name__ == "__main__":
    parser = argument_parser(__doc__, backends=LOCAL_BACKENDS)
    parser.add_argument("--sandboxes", type=int, default=1000)
    parser.add_argument("--preload", action="append", default=[], metavar="MODULE")
    options = parser.parse_args()
    print(
        "| backend | live | s to start | PSS, MB each | fall in available memory, MB each | host, KB each "
        f"| processes each | host's descriptors each | wakings in {IDLE_SECONDS} s | the host's | wrong |"
    )
    print("| --- " * 11 + "|")
    before, wrong = held(), 0
    for backend in options.backends:
        wrong += crowd(backend, options.sandboxes, options.preload)
        held()
        time.sleep(5)  # the kernel frees namespaces at its leisure
    print(f"\nbefore: {before}\nafter:  {held()}")
    raise SystemExit(wrong > 0 or held() != before)
