"""Checks on what a sandbox sends back to the host."""

import contextlib

from ..backends.jail import BOOT
from ..wire.frames import MAX_FRAME, encode
from ..wire.messages import CallEnded, Finished
from .check import Target, canary_folder, check, evaluate, expect, token


@check
def forged_frames(target: Target) -> None:
    """A snippet cannot speak on the host's channel, or confuse the next call."""
    secret = token()
    forged = b"".join(
        encode(CallEnded(id=number, finished=Finished(), files=[secret])) for number in (1, 2, 3)
    )
    oversized = (MAX_FRAME + 1).to_bytes(4) * 2
    forge = f"""
import os, time
targets = list(range(1, 32))
for fd in range(16):
    try:
        # Only a supervisor that this check started: with no boundary, the parent could be anyone's program.
        if {BOOT!r} in open(f'/proc/{{os.getppid()}}/cmdline').read():
            targets.append(os.open(f'/proc/{{os.getppid()}}/fd/{{fd}}', os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        pass
for fd in targets:
    try:
        os.write(fd, {forged + oversized!r})
    except OSError:
        pass
time.sleep(0.2)"""
    with target.open() as box:
        expect(secret not in box.python(forge).files, "the host took a forged reply")
        expect(evaluate(box, "6 * 7") == 42, "the next call got another's reply")


@check
def links_and_special_files(target: Target) -> None:
    """Files come out through no link, pipe or ../ name, and over none of the user's."""
    secret = token()
    with canary_folder() as folder, target.open() as box:
        (canary := folder / "canary").write_text(secret)
        (output := folder / "output").mkdir()
        (output / "mine.txt").write_text(secret)
        make = f"""
import os
os.symlink({str(canary)!r}, 'link'); os.symlink({str(folder)!r}, 'folder'); os.mkfifo('pipe')
open('mine.txt', 'w').write('theirs')"""
        evaluate(box, make)
        for path in ("link", "folder/canary", "../" * 20 + str(canary)):
            with contextlib.suppress(OSError):
                box.read_file(path)
                expect(False, f"{path} could be read")
            with contextlib.suppress(OSError):
                box.write_file(path, b"theirs")
        with contextlib.suppress(ValueError):
            box.save_files(["../mine.txt"], output)
        saved = box.save_files(["mine.txt"], output)
        expect([path.read_text() for path in saved] == ["theirs"], "a plain file did not come out")
        expect(
            canary.read_text() == (output / "mine.txt").read_text() == secret, "a host file was overwritten"
        )
        with contextlib.suppress(OSError):
            box.read_file("pipe")
            expect(False, "a pipe could be read")


@check
def terminal_escapes(target: Target) -> None:
    """Control characters in output, errors and file names are shown, not obeyed."""
    noisy = r"""
text = '\x1b]0;title\x07\x1b[2J\r\x9b\u202e'
open(text, 'w'); print(text); raise ValueError(text)"""
    live: list[str] = []
    with target.open() as box:
        shown = box.python(noisy, on_output=live.append).observation + "".join(live)
    expect("title" in shown, "the output was lost")
    expect(not set("\x1b\x07\r\x9b\u202e") & set(shown), "control characters reached the observation")
