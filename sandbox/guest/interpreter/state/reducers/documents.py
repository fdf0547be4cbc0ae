"""Saves documents, figures and pictures, where their own pickles fail or lose something."""

import copyreg
import io
import sys
from collections.abc import Callable
from typing import Any

from ..common.constructors import constructor, filled, imported, setter
from ..common.scope import Reduction, SaveScope, reduces
from .instances import fill_attributes, with_attributes

_new: Any = copyreg.__newobj__  # type: ignore[attr-defined]
_OF_THE_PIXELS = ("im", "_im", "palette", "pyaccess", "readonly", "_readonly", "map", "fp", "_fp", "_exif")


# lxml, and so python-docx


@reduces("lxml.etree", "_Element")
def _element(value: Any, scope: SaveScope) -> Reduction:
    """Reduces an XML element.

    A tree is saved once, as text, and each other element as a child of its parent.
    """
    members = getattr(value, "__dict__", None) or None
    if (parent := value.getparent()) is not None:
        if ("children", id(parent)) not in scope.seen:
            scope.seen["children", id(parent)] = parent, {child: at for at, child in enumerate(parent)}
        return xml_child, (parent, scope.seen["children", id(parent)][1][value]), members
    etree = sys.modules["lxml.etree"]
    tree = value.getroottree()
    text = etree.tostring(tree if tree.getroot() is value else value, encoding="utf-8", with_tail=False)
    parser = next(scope.ownership.places(tree.parser), None)
    if isinstance(tree.parser, etree.HTMLParser):
        parser = ("lxml.html", "xhtml_parser") if type(value).__module__ == "lxml.html" else None
    again = xml_root(text, parser, value.tail)
    if type(again) is not type(value) or etree.tostring(again) != etree.tostring(value):
        raise TypeError("this lxml tree would not be read back as it is")
    return xml_root, (text, parser, value.tail), members


@constructor
def xml_root(text: bytes, parser: tuple[str, str] | None, tail: str | None) -> Any:
    """Parses a tree. `parser` is where a library keeps the one that gives elements their classes."""
    made = imported("lxml.etree").fromstring(
        text, getattr(imported(parser[0]), parser[1]) if parser else None
    )
    made.tail = tail
    return made


@constructor
def xml_child(parent: Any, index: int) -> object:
    return parent[index]


@reduces("lxml.etree", "_ElementTree")
def _tree(value: Any, scope: SaveScope) -> Reduction:
    return xml_tree, (value.getroot(),)


@constructor
def xml_tree(root: object) -> object:
    return imported("lxml.etree").ElementTree(root)


# matplotlib


@reduces("matplotlib.figure", "Figure")
def _figure(value: Any, scope: SaveScope) -> Reduction:
    state = value.__getstate__()
    state.pop("_restore_to_pylab", None)  # it would get another number; `settings` opens it under its own
    state["_dpi"] = value.dpi  # its pickle goes back to the one that it was made with
    return filled(_new, (type(value),), fill_figure, (state, value.canvas.__init__, value.stale))


@reduces("matplotlib.backend_bases", "FigureCanvasBase")
def _canvas(value: Any, scope: SaveScope) -> Reduction:
    """Reduces a figure's canvas, which stays blank until `fill_figure` puts its figure on it."""
    if value.figure.canvas is not value:
        return NotImplemented
    return _new, (type(value),), {"figure": value.figure}


@setter
def fill_figure(made: Any, parts: tuple[dict[str, Any], Callable[[Any], object], bool]) -> None:
    state, put_on_canvas, is_stale = parts
    first_dpi = state.get("_original_dpi", state["_dpi"])
    made.__setstate__(state | {"_original_dpi": state["_dpi"]})  # or it would go back to the first
    put_on_canvas(made)
    made._original_dpi = first_dpi
    made.stale = is_stale  # or its picture, which came with the files, would be drawn again


@reduces("matplotlib.cbook", "CallbackRegistry")
def _callbacks(value: Any, scope: SaveScope) -> Reduction:
    """Reduces matplotlib's registry of callbacks.

    Its pickle drops most callbacks, such as those that keep a colour bar in step with its image.
    """
    for signal, callbacks in value.callbacks.items():
        for number, reference in callbacks.items():
            callback = reference()
            if callback and (scope.is_own(callback) or not signal.endswith("_event")):
                value._pickled_cids.add(number)
    return NotImplemented


# Pillow


@reduces("PIL.Image", "Image")
def _image(value: Any, scope: SaveScope) -> Reduction:
    if getattr(value, "n_frames", 1) > 1:
        raise TypeError("a picture with several frames cannot be saved")
    if getattr(value, "tile", None) and not value.fp:  # it was closed before its pixels were read
        return with_attributes(value, scope)
    state = value.__getstate__()  # which reads the pixels
    members = {name: each for name, each in vars(value).items() if name not in _OF_THE_PIXELS}
    return filled(_new, (type(value),), fill_image, (state, members))


@setter
def fill_image(made: Any, parts: tuple[object, dict[str, Any]]) -> None:
    made.__setstate__(parts[0])
    vars(made).update(parts[1])
    vars(made).setdefault("fp", None)  # as in one whose file has been read


@reduces("PIL.ImageDraw", "ImageDraw")
def _drawing(value: Any, scope: SaveScope) -> Reduction:
    if value.im is not value._image.im:
        raise TypeError("an ImageDraw whose picture has been replaced cannot be saved")
    members = {name: each for name, each in vars(value).items() if name not in ("im", "draw", "palette")}
    return filled(type(value), (value._image, value.mode), fill_attributes, members)


@reduces("PIL.ImageFont", "FreeTypeFont")
def _font(value: Any, scope: SaveScope) -> Reduction:
    """Reduces one of Pillow's fonts.

    One that came from a stream, as the default one does, would be read again from the stream's end.
    """
    if "font_bytes" not in vars(value):
        return NotImplemented
    return type(value), (io.BytesIO(value.font_bytes), *value.__getstate__()[1:])


# Beautiful Soup


@reduces("bs4.element", "Tag")
def _tag(value: Any, scope: SaveScope) -> Reduction:
    """Reduces a BeautifulSoup tag.

    A soup's own pickle is its text, which would part it from the tags that variables hold.
    """
    return with_attributes(value, scope)


# plotly


@reduces("plotly.basedatatypes", "BasePlotlyType")
def _part_of_a_chart(value: Any, scope: SaveScope) -> Reduction:
    if value.parent is not None:
        scope.left_out.append(f"the link between a plotly {type(value).__name__} and its figure")
    return NotImplemented
