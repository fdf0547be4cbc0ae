"""Building the docker backend's image."""

import io
from collections.abc import Callable
from importlib import resources

from ...errors import SandboxError
from ...text import printable
from . import engine

_LABEL = "sandcell.recipe"


def build_image(
    tag: str | None = None,
    base_image: str | None = None,
    network: str | None = None,
    progress: Callable[[str], object] = lambda line: None,
) -> str:
    """Builds Dockerfile.sandbox, with no context, and returns the tag. Raises SandboxError."""
    tag = tag or engine.DEFAULT_IMAGE
    with engine.connect(seconds=60).api as api, engine.explained("build the image"):
        events = api.build(
            fileobj=io.BytesIO(_dockerfile()),
            tag=tag,
            buildargs={"BASE_IMAGE": base_image} if base_image else {},
            network_mode=network,
            rm=True,
            forcerm=True,
            decode=True,
        )
        for event in events:
            if "error" in event:
                raise SandboxError(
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


def _dockerfile() -> bytes:
    return resources.files(__package__).joinpath("Dockerfile.sandbox").read_bytes()
