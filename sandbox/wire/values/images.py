"""Pillow's images, as their raw pixels, so that the reader runs no decoder of a file format."""

import io
import sys
from typing import Any

from .stream import TAG, LibraryMissing, Node, Reader, Writer, count, expect

_PIXEL_BYTES = 4  # the most that Pillow keeps for one
_ROW_BYTES = 8  # its pointer to each row


def is_image(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_figure(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ()))


def drawn(figure: Any) -> Any:
    """Returns a Matplotlib figure as an image."""
    from PIL import Image

    figure.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
    return Image.open(file)


def write(writer: Writer, image: Any) -> Node:
    writer.require_room(image.width * image.height)
    size = writer.add(image.tobytes())  # this loads it, which can change its mode and its palette
    palette = bytes(image.getpalette(None)) if image.mode in ("P", "PA") and image.palette else None
    return {
        TAG: "image",
        "mode": image.mode,
        "width": image.width,
        "height": image.height,
        "size": size,
        "palette": writer.node(palette and (image.palette.mode, palette)),
        "transparency": writer.node(image.info.get("transparency")),
    }


def read(reader: Reader, node: Node) -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise LibraryMissing("an image needs pillow, which is not installed") from None

    width, height = count(node["width"]), count(node["height"])
    pixels = reader.take(node["size"])
    if width * height > 8 * len(pixels):
        raise ValueError("it has an image with more pixels than bits")
    reader.charge((_PIXEL_BYTES * width + _ROW_BYTES) * height)
    image = Image.frombytes(expect(node["mode"], str), (width, height), pixels)
    if palette := reader.value(node["palette"]):
        mode, colours = palette
        image.putpalette(expect(colours, bytes), expect(mode, str))
    if (transparency := reader.value(node["transparency"])) is not None:
        image.info["transparency"] = transparency
    return image
