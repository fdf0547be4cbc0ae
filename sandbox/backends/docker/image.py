"""Building the docker backend's image."""

import contextlib
import io
import re
from collections.abc import Callable, Iterable
from importlib import resources
from typing import Any

from ...errors import CannotStart, SandboxError
from ...lists import as_list
from ...text import printable
from . import engine

_LABEL = "sandcell.recipe"
_APT_LABEL = "sandcell.apt"
_APT_NAME = re.compile(r"[a-z0-9][a-z0-9+.-]*[a-z0-9+]")  # apt takes a last dash for a removal
_APT_STEPS = """
USER 0:0
RUN apt-get update \\
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \\
        -o Dpkg::Options::=--force-unsafe-io -o APT::Cmd::Pattern-Only=true {names} \\
    && rm -rf /var/lib/apt/lists/*
USER 65534:65534
LABEL {label}="{names}"
"""


def build_image(
    tag: str | None = None,
    base_image: str | None = None,
    network: str | None = None,
    progress: Callable[[str], object] = lambda line: None,
    apt: Iterable[str] = (),
) -> str:
    """Builds Dockerfile.sandbox, with no context, and returns the tag.

    `apt` names Debian packages to add. Those that an earlier build added under this tag stay.

    Raises:
        SandboxError: the build failed. An earlier image is then as it was.
        ValueError: `apt` holds something other than a name.
    """
    tag = tag or engine.DEFAULT_IMAGE
    names = as_list("apt", apt, str)
    if odd := [name for name in names if not _APT_NAME.fullmatch(name)]:
        raise ValueError(f"{odd[0]!r} is not the name of a Debian package, such as nodejs.")
    earlier = (_described(tag).get("Config", {}).get("Labels") or {}).get(_APT_LABEL, "")
    names = sorted({*names, *filter(_APT_NAME.fullmatch, earlier.split())})
    added = _APT_STEPS.format(names=" ".join(names), label=_APT_LABEL) if names else ""
    with engine.connect(seconds=60).api as api, engine.explained("build the image"):
        events = api.build(
            fileobj=io.BytesIO(_dockerfile() + added.encode()),
            tag=tag,
            buildargs={"BASE_IMAGE": base_image} if base_image else {},
            network_mode=network,
            rm=True,
            forcerm=True,
            decode=True,
        )
        absent = ""
        for event in events:
            if unknown := re.search(
                r"E: (Unable to locate package|Package) '?([\w+.-]+)", str(event.get("stream"))
            ):
                absent = unknown[2]
            if "error" in event and absent in names:
                raise CannotStart(f"The image did not build: Debian has no package named {absent}.")
            if "error" in event:
                raise CannotStart(
                    f"The image did not build: {printable(event['error'].strip())}. "
                    "With no access to a registry or no bridge network, see --base-image and --network."
                )
            text = event.get("stream") or ("" if event.get("progress") else event.get("status", ""))
            for line in filter(str.strip, text.splitlines()):
                progress(printable(line))
    return tag


def is_outdated(tag: str | None = None) -> bool:
    """Whether it was built from another Dockerfile. One of the user's own is not. Raises SandboxError."""
    with engine.connect(seconds=30).api as api, engine.explained("inspect the image"):
        described = api.inspect_image(tag or engine.DEFAULT_IMAGE)  # type: ignore[no-untyped-call]
    built = (described["Config"].get("Labels") or {}).get(_LABEL)
    is_ours = built is not None or tag in (None, engine.DEFAULT_IMAGE)
    return is_ours and f"LABEL {_LABEL}={built}".encode() not in _dockerfile().splitlines()


def id_of(tag: str | None) -> str:
    """The image's id, or nothing if this machine's engine cannot give it."""
    with contextlib.suppress(SandboxError):
        return str(_described(tag or engine.DEFAULT_IMAGE).get("Id", ""))
    return ""


def _described(tag: str) -> dict[str, Any]:
    """Returns the engine's description of the image, which is empty if there is none. Raises CannotStart."""
    with engine.connect(seconds=30).api as api, engine.explained("inspect the image"):
        from docker.errors import ImageNotFound

        with contextlib.suppress(ImageNotFound):
            return dict(api.inspect_image(tag))  # type: ignore[no-untyped-call]
    return {}


def _dockerfile() -> bytes:
    return resources.files(__package__).joinpath("Dockerfile.sandbox").read_bytes()
