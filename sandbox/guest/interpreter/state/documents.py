"""Saves documents, figures and pictures, where their own pickles fail or lose something."""

import copyreg
import sys
from typing import Any

from .makers import filled, imported, maker, setter
from .scope import Reduction, Scope, reduces

_new: Any = copyreg.__newobj__  # type: ignore[attr-defined]


# lxml, and so python-docx


@reduces("lxml.etree", "_Element")
def _element(value: Any, scope: Scope) -> Reduction:
    """A tree is saved once, as text, and each other element as a child of its parent."""
    members = getattr(value, "__dict__", None) or None
    if (parent := value.getparent()) is not None:
        if ("children", id(parent)) not in scope.seen:
            scope.seen["children", id(parent)] = parent, {child: at for at, child in enumerate(parent)}
        return xml_child, (parent, scope.seen["children", id(parent)][1][value]), members
    etree, tree = sys.modules["lxml.etree"], value.getroottree()
    text = etree.tostring(tree if tree.getroot() is value else value, encoding="utf-8", with_tail=False)
    parser = next(scope.homes.places(tree.parser), None)
    if isinstance(tree.parser, etree.HTMLParser):
        parser = ("lxml.html", "xhtml_parser") if type(value).__module__ == "lxml.html" else None
    again = xml_root(text, parser, value.tail)
    if type(again) is not type(value) or etree.tostring(again) != etree.tostring(value):
        raise TypeError("this lxml tree would not be read back as it is")
    return xml_root, (text, parser, value.tail), members


@maker
def xml_root(text: bytes, parser: tuple[str, str] | None, tail: str | None) -> Any:
    """`parser` is where a library keeps the one that gives elements their classes."""
    made = imported("lxml.etree").fromstring(
        text, getattr(imported(parser[0]), parser[1]) if parser else None
    )
    made.tail = tail
    return made


@maker
def xml_child(parent: Any, index: int) -> object:
    return parent[index]


@reduces("lxml.etree", "_ElementTree")
def _tree(value: Any, scope: Scope) -> Reduction:
    return xml_tree, (value.getroot(),)


@maker
def xml_tree(root: object) -> object:
    return imported("lxml.etree").ElementTree(root)


# matplotlib


@reduces("matplotlib.figure", "Figure")
def _figure(value: Any, scope: Scope) -> Reduction:
    state = value.__getstate__()
    state.pop("_restore_to_pylab", None)  # it would get another number; `settings` opens it under its own
    return filled(_new, (type(value),), fill_figure, (state, type(value.canvas), value.stale))


@setter
def fill_figure(made: Any, parts: tuple[dict[str, Any], type, bool]) -> None:
    state, canvas, is_stale = parts
    made.__setstate__(state)
    canvas(made)
    made.stale = is_stale  # or its picture, which came with the files, would be drawn again


@reduces("matplotlib.cbook", "CallbackRegistry")
def _callbacks(value: Any, scope: Scope) -> Reduction:
    """Its pickle drops most callbacks, such as those that keep a colour bar in step with its image."""
    for signal, callbacks in value.callbacks.items():
        for number, reference in callbacks.items():
            callback = reference()
            if callback and (scope.is_own(callback) or not signal.endswith("_event")):
                value._pickled_cids.add(number)
    return NotImplemented


# Pillow


@reduces("PIL.Image", "Image")
def _image(value: Any, scope: Scope) -> Reduction:
    if getattr(value, "n_frames", 1) > 1:
        raise TypeError("a picture with several frames cannot be saved")
    members = {name: vars(value)[name] for name in ("format", "filename") if name in vars(value)}
    return filled(_new, (type(value),), fill_image, (value.__getstate__(), members))


@setter
def fill_image(made: Any, parts: tuple[object, dict[str, Any]]) -> None:
    made.__setstate__(parts[0])
    vars(made).update(parts[1])
    vars(made).setdefault("fp", None)  # as in one whose file has been read


# plotly


@reduces("plotly.basedatatypes", "BasePlotlyType")
def _part_of_a_chart(value: Any, scope: Scope) -> Reduction:
    if value.parent is not None:
        scope.left_out.append(f"the link between a plotly {type(value).__name__} and its figure")
    return NotImplemented
