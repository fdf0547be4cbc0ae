"""Turns a shown or open matplotlib figure into a PNG in the workspace. Loaded when pyplot is imported."""

import os
import sys
from typing import Any

from matplotlib._pylab_helpers import Gcf
from matplotlib.figure import Figure

from .fonts import tell_of_missing
from .values import free_path

_WORKSPACE = os.environ["SANDCELL_WORKSPACE"]
_savefig = Figure.savefig
shown: list[Figure] = []  # the last one that `show` closed


def install(pyplot: Any) -> None:
    """Patches, because snippets so often pick a backend of their own."""
    save_current = pyplot.savefig

    def show(*args: object, **kwargs: object) -> None:
        save_changed()
        shown[:] = [pyplot.gcf()] if pyplot.get_fignums() else shown
        pyplot.close("all")

    def savefig(*args: Any, **kwargs: Any) -> None:
        """In a script with no screen, `savefig` after `show` writes the picture, not a blank one."""
        (shown[0].savefig if shown and not pyplot.get_fignums() else save_current)(*args, **kwargs)

    Figure.savefig = _save_and_remember  # type: ignore[method-assign,assignment]
    Figure.show = lambda *args, **kwargs: save_changed()  # type: ignore[method-assign]
    pyplot.show, pyplot.savefig = show, savefig


def _save_and_remember(figure: Any, fname: Any, **options: Any) -> None:
    had_png = _is_saved(figure)
    _savefig(figure, fname, **options)
    tell_of_missing(figure)
    path = os.path.abspath(fname) if isinstance(fname, str | os.PathLike) else ""
    figure.has_png = had_png or (path.startswith(f"{_WORKSPACE}/") and path.lower().endswith(".png"))
    figure.stale = False


def _is_saved(figure: Figure) -> bool:
    return getattr(figure, "has_png", False) and not figure.stale


def save_changed() -> None:
    """Figures stay open, as in CPython, so that the next snippet can add to one or save it."""
    for manager in Gcf.get_all_fig_managers():
        if not _is_saved(figure := manager.canvas.figure):
            try:
                figure.savefig(free_path("png"), bbox_inches="tight")
            except Exception as error:
                print(f"Figure {manager.num} could not be drawn: {error!r}", file=sys.stderr)
                Gcf.destroy(manager)
