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
    """Patches pyplot, since a backend of ours would not do: snippets so often pick their own."""
    save_current = pyplot.savefig

    def show(*args: object, **kwargs: object) -> None:
        save_changed()
        shown[:] = [pyplot.gcf()] if pyplot.get_fignums() else shown
        pyplot.close("all")

    def savefig(*args: Any, **kwargs: Any) -> None:
        """Saves the picture even after `show`, as a script with no screen does, and not a blank one."""
        (shown[0].savefig if shown and not pyplot.get_fignums() else save_current)(*args, **kwargs)

    Figure.savefig = _save_and_remember  # type: ignore[method-assign,assignment]
    Figure.show = lambda *args, **kwargs: save_changed()  # type: ignore[method-assign]
    pyplot.show = show
    pyplot.savefig = savefig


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
    """Saves the figures that have changed. They stay open, so that the next snippet can add to one."""
    for manager in Gcf.get_all_fig_managers():
        if not _is_saved(figure := manager.canvas.figure):
            try:
                figure.savefig(free_path("png"), bbox_inches="tight")
            except Exception as error:
                print(f"Figure {manager.num} could not be drawn: {error!r}", file=sys.stderr)
                Gcf.destroy(manager)
