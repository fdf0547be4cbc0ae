"""The JSON equals of numpy's and pandas' values. Neither library is imported."""

from typing import Any


def plain(value: Any) -> object:
    """Returns the JSON equal of a value, as an encoder's `default`. Raises TypeError if it has none."""
    kind = type(value)
    if any(each.__module__.partition(".")[0] in ("numpy", "pandas") for each in kind.__mro__):
        if kind.__name__ == "NAType":
            return None
        # A date would become a bare count of nanoseconds, and a record lose its fields' names.
        fits = getattr(getattr(value, "dtype", None), "kind", "V") in "biufUTO" and hasattr(value, "tolist")
        if fits and type(equal := value.tolist()) is not kind:  # a long double stays as it is
            return equal
    advice = ". Convert it, for example with .to_dict('records')" if kind.__name__ == "DataFrame" else ""
    raise TypeError(f"Object of type {kind.__name__} is not JSON serializable{advice}")
