"""Saves pandas' and polars' objects.

pandas decides whether a write must copy by the references that its blocks and indexes hold beside their
memory. Since the memory comes back shared exactly as it was, those must too.
"""

import copyreg
import gc
import sys
from typing import Any

from ...rollback import threads
from ..common.constructors import constructor, filled, imported, setter
from ..common.scope import Reduction, SaveScope, reduces

_new: Any = copyreg.__newobj__  # type: ignore[attr-defined]


def _pandas_version() -> list[str]:
    return str(sys.modules["pandas"].__version__).split(".")[:2]


@reduces("pandas._libs.internals", "BlockValuesRefs")
def _references(value: object, scope: SaveScope) -> Reduction:
    return type(value), ()  # each block and index adds itself


@reduces("pandas._libs.internals", "Block")
def _block(value: Any, scope: SaveScope) -> Reduction:
    return pandas_block, (value.values, value.mgr_locs.indexer, value.ndim, value.refs)


@constructor
def pandas_block(values: object, columns: object, dimensions: int, references: object) -> object:
    placement = imported("pandas._libs.internals").BlockPlacement(columns)
    new_block = imported("pandas.core.internals.blocks").new_block
    return new_block(values, placement, ndim=dimensions, refs=references)


@reduces("pandas.core.internals.managers", "SingleBlockManager")
def _series_manager(value: Any, scope: SaveScope) -> Reduction:
    return type(value), (value.blocks[0], value.axes[0])


@reduces("pandas.core.indexes.base", "Index")
def _index(value: Any, scope: SaveScope) -> Reduction:
    make, arguments, *_ = value.__reduce__()
    members = {name: member for name, member in _without_accessors(value).items() if name != "_cache"}
    return filled(make, arguments, link_index, (_pandas_version(), members))


@setter
def link_index(made: Any, state: tuple[list[str], dict[str, Any]]) -> None:
    """Joins an index to the memory and the references that it shared.

    Its constructor may have copied the data. Under another version of pandas, that copy has to do.
    """
    version, members = state
    if version == _pandas_version():
        vars(made).update(members, _cache={})
        if (references := members.get("_references")) is not None:
            references.add_index_reference(made)


@reduces("pandas.core.generic", "NDFrame")
def _frame(value: Any, scope: SaveScope) -> Reduction:
    state = value.__getstate__()
    others = {name: member for name, member in _without_accessors(value).items() if name not in state}
    return filled(_new, (type(value),), fill_frame, (state, _pandas_version(), others))


@setter
def fill_frame(made: Any, parts: tuple[dict[str, Any], list[str], dict[str, Any]]) -> None:
    """Fills a frame or a series.

    `others` are the user's attributes, and before pandas 3 the links between a frame and its columns.
    """
    state, version, others = parts
    made.__setstate__(state)
    is_same = version == _pandas_version()
    vars(made).update({name: each for name, each in others.items() if is_same or not name.startswith("_")})


def _without_accessors(value: Any) -> dict[str, Any]:
    return {name: member for name, member in vars(value).items() if name not in value._accessors}


@reduces("pandas.core.arrays.arrow.array", "ArrowExtensionArray")
def _arrow_column(value: Any, scope: SaveScope) -> Reduction:
    """Reduces a column that Arrow backs. Its own state would be a copy, with the chunks joined."""
    return _new, (type(value),), vars(value) | {"_cache": {}}


@reduces("polars", "DataFrame", "Series", "LazyFrame")
def _polars(value: Any, scope: SaveScope) -> Reduction:
    """Reduces a polars object without polars' threads, which this fork lacks."""
    if id(value) in scope.reductions:
        return scope.reductions[id(value)][1]
    return threads.reduce_without_pool(sys.modules["polars"], value) or NotImplemented


def reduce_queries() -> dict[int, tuple[object, Reduction]]:
    """Reduces polars' lazy queries before the fork, as one that holds a frame needs the threads."""
    found: dict[int, tuple[object, Reduction]] = {}
    kind = getattr(sys.modules.get("polars"), "LazyFrame", None)
    for value in gc.get_referrers(kind) if kind and not threads.are_lost() else ():
        if type(value) is kind:
            try:
                found[id(value)] = value, (_new, (kind,), value.__getstate__())
            except Exception:  # the fork meets the same error, and names the variable
                continue
    return found
