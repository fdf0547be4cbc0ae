"""Carries the host's values into a sandbox. Nothing comes back this way, so the host never unpickles.

A pickle of a pandas or numpy object holds internals that change between versions, and the image's
versions need not be the host's. So those objects travel in parts, and public constructors rebuild them.
"""

import io
import pickle
import sys
import threading
from collections.abc import Mapping
from datetime import timezone, tzinfo
from types import ModuleType
from typing import Any

from sandbox import Sandbox

_FILE = ".sandcell-variable"


class SentVariables:
    """Remembers what one sandbox has been sent."""

    def __init__(self) -> None:
        self._sent: dict[str, object] = {}
        self._lock = threading.Lock()

    def missing(self, values: Mapping[str, object]) -> list[str]:
        return [name for name in values if name not in self._sent or self._sent[name] is not values[name]]

    def send(self, box: Sandbox, values: Mapping[str, object]) -> None:
        """Copies in the values that are new or replaced. Raises ValueError, naming one that cannot go."""
        with self._lock:
            for name in self.missing(values):
                try:
                    _Packer(packed := io.BytesIO(), protocol=4).dump(values[name])
                    box.write_file(_FILE, packed.getvalue())
                    box.call_in_session(_unpack, name, f"{box.workspace}/{_FILE}")
                except (OSError, pickle.PicklingError, TypeError, AttributeError) as error:
                    raise ValueError(
                        f"The variable {name!r} cannot be copied into the sandbox: {error}. Data can, if the "
                        "sandbox has its library; to offer a function of yours, pass functions=[...]."
                    ) from error
                self._sent[name] = values[name]

    def note(self, result: Mapping[str, Any]) -> None:
        """Notes a call's result. If it lost the session's variables, they will all be sent again."""
        if result.get("state") == "lost":
            self._sent = {}


class _Packer(pickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, ModuleType):
            return "module", value.__name__
        library = type(value).__module__.partition(".")[0]
        if library == "builtins":
            return None
        if library == "pytz" and isinstance(value, tzinfo):  # pandas 3 no longer brings pytz
            zone = getattr(value, "zone", None)
            offset = value.utcoffset(None)
            return ("same", timezone(offset)) if offset is not None else ("zone", zone)
        numpy = sys.modules.get("numpy")
        pandas = sys.modules.get("pandas")
        if numpy and isinstance(value, numpy.generic):
            return "scalar", numpy.asarray(value)
        if numpy and type(value) is numpy.ndarray:
            if value.dtype == object:
                cells = value.ravel().tolist()
                if set(map(type, cells)) <= {str, int, float, bool, type(None)}:
                    return "objects", pickle.dumps(cells, 4), value.shape  # spares a call here for each cell
                return "objects", cells, value.shape
            numpy.save(saved := io.BytesIO(), value)
            return "array", saved.getvalue()
        return _pandas_parts(pandas, value) if pandas else None


def _pandas_parts(pandas: Any, value: Any) -> tuple[Any, ...] | None:
    def cells(column: Any) -> Any:
        plain = not isinstance(column.dtype, pandas.api.extensions.ExtensionDtype)
        return column.to_numpy() if plain else column.array

    if isinstance(value, pandas.DataFrame):
        return (
            "frame",
            [cells(column) for _, column in value.items()],
            value.index,
            value.columns,
            value.attrs,
        )
    if isinstance(value, pandas.Series):
        return "series", cells(value), value.index, value.name
    if isinstance(value, pandas.MultiIndex):
        return "levels", list(value.levels), list(value.codes), list(value.names)
    if isinstance(value, pandas.RangeIndex):
        return "range", value.start, value.stop, value.step, value.name
    if isinstance(value, pandas.Index):
        frequency = value.freqstr if value.dtype.kind in "mM" and hasattr(value, "freqstr") else None
        return "index", cells(value), value.name, frequency
    if isinstance(value, pandas.Categorical):
        return "categories", value.codes, value.categories, value.ordered
    if isinstance(value, pandas.arrays.DatetimeArray) and value.tz:
        return "instants", value.tz_convert(None).to_numpy(), value.tz
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return "typed", value.to_numpy(dtype=object), str(value.dtype)
    return None


def _unpack(name: str, path: str) -> None:
    """Loads a packed value into the session's variable `name`. It runs inside the sandbox."""
    # The C modules, as a snippet may have rebound what `pickle`, `io` and `os` take from them.
    import _io as io
    import _pickle as pickle
    import importlib.util
    import posix as os
    import sys
    import zoneinfo

    def rebuild(kind: str, *parts: Any) -> Any:
        if kind in ("same", "module", "zone", "scalar"):
            makers: Any = {
                "module": importlib.import_module,
                "zone": zoneinfo.ZoneInfo,
                "scalar": lambda a: a[()],
            }
            return makers[kind](*parts) if kind in makers else parts[0]
        import numpy

        if kind == "array":
            return numpy.load(io.BytesIO(parts[0]), allow_pickle=True)
        if kind == "objects":
            objects = pickle.loads(parts[0]) if isinstance(parts[0], bytes) else parts[0]
            return numpy.fromiter(objects, object, len(objects)).reshape(parts[1])
        import pandas

        # Each dtype is passed on, or pandas would guess a new one for a column of objects.
        whole: Any = (kind, *parts)
        match whole:
            case "frame", columns, index, labels, attrs:
                series = {at: pandas.Series(cells, dtype=cells.dtype) for at, cells in enumerate(columns)}
                frame = pandas.DataFrame(series, index=range(len(index)))
                frame.index = index
                frame.columns = labels
                frame.attrs = attrs
                return frame
            case "series", cells, index, label:
                return pandas.Series(cells, index, cells.dtype, label)
            case "levels", levels, codes, labels:
                return pandas.MultiIndex(levels, codes, names=labels)
            case "range", start, stop, step, label:
                return pandas.RangeIndex(start, stop, step, name=label)
            case "index", cells, label, frequency:
                index = pandas.Index(cells, cells.dtype, name=label, tupleize_cols=False)
                return type(index)(index, freq=frequency) if frequency else index
            case "categories", codes, categories, ordered:
                return pandas.Categorical.from_codes(codes, categories, ordered)
            case "instants", instants, zone:
                return pandas.DatetimeIndex(instants).tz_localize("UTC").tz_convert(zone).array
            case "typed", cells, "str" if int(pandas.__version__.split(".")[0]) < 3:
                return cells  # older versions keep text as objects
            case "typed", cells, dtype:
                if "pyarrow" in dtype and not importlib.util.find_spec("pyarrow"):
                    return pandas.array(cells.tolist())  # the nearest of pandas' own nullable types
                return pandas.array(cells, dtype)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, parts: Any) -> Any:
            return rebuild(*parts)

    with open(path, "rb") as file:
        os.remove(path)
        setattr(sys.modules["__main__"], name, Unpacker(file).load())
