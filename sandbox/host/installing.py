"""Adds packages to a sandbox that is running.

A second sandbox, the donor, is started with them. That fetches and builds them in the usual way, wherever
the backend runs, and shows that a restart will work. The new files are then copied from it. Where that cannot
do, the session moves into the donor instead.
"""

import contextlib
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import PackageError, SandboxError
from ..guest.libraries import ADDED, LIVE
from ..limits import Limits
from ..packages.bundling import list_distributions, pack_distributions
from ..packages.requirements import checked, name_of
from ..text import printable
from . import archive, helpers
from .connection import Connection
from .contents import Contents
from .live_packages import Bundle
from .saved import Blocks, SavedState

_SHARE_OF_THE_DISK = 4  # a checkpoint keeps another copy, and the user's files need the rest
_PACKED = "sandcell-packages.zip"


def copy_packages(
    guest: Connection,
    donor: Connection,
    limits: Limits,
    requirements: Sequence[str],
    start_donor: Callable[[list[str]], Connection] | None = None,
) -> bool:
    """Copies in what only the donor has. Returns False, with nothing changed, if the session must move.

    `start_donor` starts another, which also meets the requirements that it is given.
    """

    def run(where: Connection, function: Callable[..., object], *arguments: object) -> Any:
        return helpers.run_helper(where, limits, function, arguments, in_session=False)

    try:
        added, own = map(dict[str, str], run(guest, list_distributions, LIVE))
        wanted = dict[str, str](run(donor, list_distributions, LIVE)[0])
        present = own | added
        # The guest's own version of these may be imported already.
        if clashing := [name for name, version in wanted.items() if present.get(name, version) != version]:
            asked = wanted.keys() & set(map(name_of, requirements))
            if not start_donor or not asked.isdisjoint(clashing):
                return False
            # The donor may only have taken releases that have come out since, so the guest's are tried.
            pins = {name: wanted[name] for name in asked} | {name: present[name] for name in clashing}
            try:
                another = start_donor(checked(f"{name}=={version}" for name, version in pins.items()))
            except (SandboxError, ValueError):
                return False
            with contextlib.closing(another):
                return copy_packages(guest, another, limits, requirements)
        if not (new := sorted(wanted.keys() - added.keys())):
            return True
        if not run(
            donor, pack_distributions, new, ADDED, _PACKED, (limits.disk_mb << 20) // _SHARE_OF_THE_DISK
        ):
            return False
        file = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as its bundle
        weakref.finalize(guest, file.close)
        file.writelines(donor.files.read(_PACKED))
        bundle = Bundle(requirements, file)
        guest.retrying(lambda: bundle.copy_in(guest.files))
    except (OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise PackageError(f"Cannot add {', '.join(requirements)}: {printable(str(error)[:300])}") from None
    guest.live_packages.bundles.append(bundle)
    return True


def move_session(
    guest: Connection, donor: Connection, limits: Limits, save: Callable[[Blocks], SavedState]
) -> dict[str, str]:
    """Goes on in the donor, and returns why any variable is missing. After a failure, nothing has changed."""
    with tempfile.TemporaryFile() as file:
        archive.write(file, save)
        with archive.opened(file) as (state, blocks):
            Contents(donor, limits).restore(state, blocks)
    lost = dict(donor.pending.missing)
    guest.take_over(donor)
    return lost
