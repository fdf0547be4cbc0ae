"""Fuzzes the network's own parsing: python tests/fuzz/network_parsers.py -max_total_time=120

That is a listed or requested host, the guest's reading of a DNS query, and the scrubbing of a reply.
"""

import sys

import atheris

with atheris.instrument_imports(include=["sandbox.network", "sandbox.guest.supervisor.names"]):
    from sandbox.guest.supervisor.names import Names
    from sandbox.network import hosts
    from sandbox.network.scrubbing import Scrubber

PARTS = [
    "a",
    "test",
    ".",
    ":",
    "::",
    "[",
    "]",
    "*.",
    "0",
    "1",
    "127",
    "0x",
    "f",
    "%",
    "443",
    "localhost",
    "ffff",
    "\0",
    "\n",
]


def read_host(text):
    try:
        entry = hosts.parse(text)
    except ValueError:
        return
    assert hosts.parse(str(entry)) == entry and hosts.plain(entry.host) == entry.host
    assert set(entry.host) <= set("abcdefghijklmnopqrstuvwxyz0123456789.:_-")
    assert entry.covers(entry) and not entry.names(f"x{entry.host}") and not entry.names(f"{entry.host}.x")


def answer(query):
    if reply := Names().reply_to(query):
        assert reply[:2] == query[:2] and len(reply) <= 512 and not Names().reply_to(reply)


ESCAPED = Scrubber({b"a%": b"<"})


def scrub(source):
    def text(longest, letters=b"abc"):  # of few letters, so that values overlap each other and the cuts
        chosen = source.ConsumeBytes(source.ConsumeIntInRange(1, longest))
        return bytes(letters[byte % len(letters)] for byte in chosen)

    replacements = {text(5) or b"a": b"<%d>" % number for number in range(3)}
    pieces = [text(6) for _ in range(5)]
    scrubbed = b"".join(Scrubber(replacements).each(pieces))
    assert scrubbed == Scrubber(replacements).whole(b"".join(pieces))
    assert not any(value in scrubbed for value in replacements)
    pieces = [text(5, b"a%25") for _ in range(2)]
    scrubbed = b"".join(ESCAPED.each(pieces))
    assert scrubbed == ESCAPED.whole(b"".join(pieces)) and b"a%" not in scrubbed


def one_input(data):
    read_host(data.decode(errors="replace"))
    read_host("".join(PARTS[byte % len(PARTS)] for byte in data[:12]))
    answer(data)
    answer(b"id\1\0\0\1" + bytes(6) + data)
    scrub(atheris.FuzzedDataProvider(data))


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
