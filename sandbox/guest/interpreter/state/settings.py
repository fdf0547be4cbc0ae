"""The settings that Python and the libraries keep, and that no variable holds.

Each has a function that reads it, and one that writes it; both are given the module. Reading returns None
if there is nothing to keep. A setting's phrase is part of the saved format.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from .common.constructors import imported
from .common.folders import portable_path
from .common.scope import EntryKey, SaveScope
from .reducers import duck, files, generators

Read = Callable[[Any, SaveScope], object]
Write = Callable[[Any, Any], object]
_SETTINGS: dict[tuple[str, str], tuple[Read, Write]] = {}  # by module and phrase
_INTERPRETER = __name__.rsplit(".", 2)[0]


def readers(scope: SaveScope) -> dict[EntryKey, Callable[[], object]]:
    """Returns a function for each setting whose module is in use."""
    return {
        EntryKey("setting", module, phrase): functools.partial(read, sys.modules[module], scope)
        for (module, phrase), (read, _) in _SETTINGS.items()
        if sys.modules.get(module) and module not in scope.ownership.own_modules
    }


def write(key: EntryKey, value: object) -> None:
    with contextlib.suppress(ModuleNotFoundError):  # then no code can meet the difference
        _SETTINGS[key.owner, key.name][1](imported(key.owner), value)


def _simple(module: str, phrase: str, getter: str, setter: str, usual: object = None) -> None:
    def read(library: Any, scope: SaveScope) -> object:
        return None if (value := getattr(library, getter)()) == usual else value

    _SETTINGS[module, phrase] = read, lambda library, value: getattr(library, setter)(value)


def _options(module: str, phrase: str, getter: str, setter: str) -> None:
    _SETTINGS[module, phrase] = (
        lambda library, scope: getattr(library, getter)(),
        lambda library, value: getattr(library, setter)(**value),
    )


def _reads(module: str, phrase: str, write: Write) -> Callable[[Read], Read]:
    def register(read: Read) -> Read:
        _SETTINGS[module, phrase] = read, write
        return read

    return register


def _set_attributes(target: object, values: dict[str, object]) -> None:
    for name, value in values.items():
        setattr(target, name, value)


# Python

_simple("random", "the state of random", "getstate", "setstate")
_simple("decimal", "decimal's context", "getcontext", "setcontext")
_simple("sys", "the limit on an integer's digits", "get_int_max_str_digits", "set_int_max_str_digits", 0)
_simple("_csv", "csv's limit on a field's size", "field_size_limit", "field_size_limit", 128 << 10)
_simple("_socket", "the sockets' default timeout", "getdefaulttimeout", "setdefaulttimeout")
_simple("calendar", "the first day of the week", "firstweekday", "setfirstweekday", 0)
_simple("tracemalloc", "the tracing of memory", "is_tracing", "start", False)


@_reads("sys", "the recursion limit", lambda module, limit: module.setrecursionlimit(limit))
def _recursion_limit(module: Any, scope: SaveScope) -> object:
    return scope.before.recursion_limit


@_reads("os", "the umask", lambda module, mask: module.umask(mask))
def _umask(module: Any, scope: SaveScope) -> object:
    return os.umask(0o77)


def _set_collector(gc: Any, value: tuple[bool, tuple[int, ...]]) -> None:
    (gc.enable if value[0] else gc.disable)()
    gc.set_threshold(*value[1])


@_reads("gc", "the garbage collector's settings", _set_collector)
def _collector(gc: Any, scope: SaveScope) -> object:
    is_usual = scope.before.collects and gc.get_threshold()[0] in (700, 2000)
    return None if is_usual else (scope.before.collects, gc.get_threshold())


def _set_time_zone(time: Any, names: object) -> None:
    if names != (time.tzname, time.timezone):
        time.tzset()


@_reads("time", "the time zone", _set_time_zone)
def _time_zone(time: Any, scope: SaveScope) -> object:
    return time.tzname, time.timezone


@_reads("_locale", "the locale", lambda module, name: module.setlocale(module.LC_ALL, name))
def _locale(module: Any, scope: SaveScope) -> object:
    name = module.setlocale(module.LC_ALL)
    is_usual = all(part.startswith("LC_CTYPE=") or part.endswith("=C") for part in name.split(";"))
    return None if is_usual else name


@_reads("sys", "the replaced standard streams and hooks of sys", _set_attributes)
def _streams(module: Any, scope: SaveScope) -> object:
    names = ("stdin", "stdout", "stderr", "displayhook", "excepthook")
    found = {name: getattr(sys, name, None) for name in names}
    return {name: each for name, each in found.items() if each is not getattr(sys, f"__{name}__")} or None


def _reconfigure(module: Any, streams: dict[str, dict[str, str]]) -> None:
    for name, options in streams.items():
        getattr(module, name).reconfigure(**options)


@_reads("sys", "the encodings of the standard streams", _reconfigure)
def _encodings(module: Any, scope: SaveScope) -> object:
    streams = {name: getattr(sys, name) for name in ("__stdout__", "__stderr__")}
    return {name: {"encoding": each.encoding, "errors": each.errors} for name, each in streams.items()}


def _register_subclasses(module: Any, pairs: list[tuple[Any, type]]) -> None:
    for base, kind in pairs:
        base.register(kind)


@_reads("abc", "the classes registered with collections.abc and numbers", _register_subclasses)
def _registered_subclasses(abc: Any, scope: SaveScope) -> object:
    members = [*vars(sys.modules["_collections_abc"]).values()]
    members += getattr(sys.modules.get("numbers"), "__dict__", {}).values()
    pairs = [
        (base, each()) for base in members if type(base) is abc.ABCMeta for each in abc._get_dump(base)[0]
    ]
    return [(base, kind) for base, kind in pairs if kind and scope.is_own(kind)] or None


@_reads(
    "xml.etree.ElementTree", "ElementTree's namespaces", lambda tree, known: tree._namespace_map.update(known)
)
def _namespaces(tree: Any, scope: SaveScope) -> object:
    return dict(tree._namespace_map)


def _set_handlers(module: Any, handlers: dict[int, object]) -> None:
    for number, handler in handlers.items():
        module.signal(number, handler)


@_reads("_signal", "the signal handlers", _set_handlers)
def _signal_handlers(module: Any, scope: SaveScope) -> object:
    usual = {module.SIGPIPE: module.SIG_IGN, module.SIGXFSZ: module.SIG_IGN}
    return {
        number: handler
        for number, handler in scope.before.handlers.items()
        if number != module.SIGINT and handler not in (None, usual.get(number, module.SIG_DFL))
    } or None


def _set_filters(warnings: Any, filters: list[tuple[Any, ...]]) -> None:
    """Puts back the warning filters. A library's category is looked for only among those that are loaded."""
    warnings.resetwarnings()
    for action, message, category, *rest in filters:
        if type(category) is tuple:
            category = getattr(sys.modules.get(category[0]), category[1], None)
        if category:
            warnings.filters.append((action, message, category, *rest))


@_reads("warnings", "the filters of warnings", _set_filters)
def _warning_filters(warnings: Any, scope: SaveScope) -> object:
    return [
        (action, message, kind if scope.is_own(kind) else (kind.__module__, kind.__name__), *rest)
        for action, message, kind, *rest in warnings.filters
    ]


def _set_logging(logging: Any, value: dict[str, Any]) -> None:
    for level, name in value["levels"].items():
        logging.addLevelName(level, name)
    for name, fields in value["loggers"].items():
        _set_attributes(logging.getLogger(name), fields)
    logging.captureWarnings(value["captures_warnings"])
    logging.disable(value["disabled"])  # which also empties the loggers' caches


@_reads("logging", "logging's configuration", _set_logging)
def _logging(logging: Any, scope: SaveScope) -> object:
    usual = {"level": 0, "propagate": True, "disabled": False, "handlers": [], "filters": []}
    loggers = {}
    for name, logger in {"": logging.root, **logging.root.manager.loggerDict}.items():
        if isinstance(logger, logging.Logger):
            fields = {field: getattr(logger, field) for field in usual}
            if all(type(handler) is logging.NullHandler for handler in logger.handlers):
                fields["handlers"] = []
            if changed := {field: each for field, each in fields.items() if each != usual[field]}:
                loggers[name] = changed
    value = {
        "loggers": loggers,
        "levels": dict(logging._levelToName),
        "disabled": logging.root.manager.disable,
        "captures_warnings": logging._warnings_showwarning is not None,
    }
    is_usual = loggers == {"": {"level": logging.WARNING}} and len(logging._levelToName) == 6
    return None if is_usual and not (value["disabled"] or value["captures_warnings"]) else value


def _set_dialects(csv: Any, dialects: dict[str, dict[str, Any]]) -> None:
    for name, options in dialects.items():
        csv.register_dialect(name, **options)


@_reads("csv", "csv's dialects", _set_dialects)
def _dialects(csv: Any, scope: SaveScope) -> object:
    names = sorted(set(csv.list_dialects()) - {"excel", "excel-tab", "unix"})
    return {name: files.dialect_options(csv.get_dialect(name)) for name in names} or None


def _update_tables(module: Any, tables: dict[str, dict[Any, Any]]) -> None:
    for name, table in tables.items():
        getattr(module, name).update(table)


def _set_adapters(sqlite3: Any, tables: dict[str, dict[Any, Any]]) -> None:
    for (kind, _), adapter in tables["adapters"].items():
        sqlite3.register_adapter(kind, adapter)
    sqlite3.converters.update(tables["converters"])


@_reads("sqlite3", "sqlite3's adapters and converters", _set_adapters)
def _adapters(sqlite3: Any, scope: SaveScope) -> object:
    def is_added(function: object) -> bool:
        return getattr(function, "__module__", None) != "sqlite3.dbapi2"

    tables = {
        name: {key: each for key, each in getattr(sqlite3, name).items() if is_added(each)}
        for name in ("adapters", "converters")
    }
    return tables if any(tables.values()) else None


@_reads("copyreg", "the reducers registered with copyreg", _update_tables)
def _reducers(copyreg: Any, scope: SaveScope) -> object:
    table = {kind: reducer for kind, reducer in copyreg.dispatch_table.items() if scope.is_own(reducer)}
    return {"dispatch_table": table} if table else None


@_reads("sys", "the added import finders", lambda module, finders: module.meta_path.extend(finders))
def _finders(module: Any, scope: SaveScope) -> object:
    return [finder for finder in sys.meta_path if scope.is_own(finder)] or None


@_reads("tempfile", "the temporary folder", lambda module, path: setattr(module, "tempdir", path))
def _temporary_folder(tempfile: Any, scope: SaveScope) -> object:
    return portable_path(path, scope.config) if type(path := tempfile.tempdir) is str else path


# Libraries

_options("numpy", "numpy's print options", "get_printoptions", "set_printoptions")
_options("numpy", "numpy's handling of errors", "geterr", "seterr")


def _configure_sklearn(sklearn: Any, options: dict[str, object]) -> None:
    sklearn.set_config(**options)


@_reads("sklearn", "scikit-learn's configuration", _configure_sklearn)
def _sklearn_configuration(sklearn: Any, scope: SaveScope) -> object:
    usual = sklearn._config._global_config
    return {name: value for name, value in sklearn.get_config().items() if value != usual.get(name)} or None


@_reads("numpy.random", "the state of numpy.random", lambda module, state: module.set_state(state))
def _numpy_state(module: Any, scope: SaveScope) -> object:
    kind, keys, *rest = module.get_state()
    return kind, keys.tolist(), *rest


def _set_pandas_options(pandas: Any, options: dict[str, object]) -> None:
    with imported("warnings").catch_warnings(action="ignore"):  # a deprecated one has warned already
        for name, value in options.items():
            pandas.set_option(name, value)


@_reads("pandas", "pandas' options", _set_pandas_options)
def _pandas_options(pandas: Any, scope: SaveScope) -> object:
    frames = sys.modules[f"{_INTERPRETER}.display.frames"]
    options = frames.pandas_options(pandas)
    first = frames.FIRST_OPTIONS
    return {name: value for name, value in options.items() if value is not first.get(name)} or None


def _set_accessors(pandas: Any, accessors: list[tuple[str, str, type]]) -> None:
    for owner, name, kind in accessors:
        getattr(pandas.api.extensions, f"register_{owner.lower()}_accessor")(name)(kind)


@_reads("pandas", "the accessors registered with pandas", _set_accessors)
def _accessors(pandas: Any, scope: SaveScope) -> object:
    return [
        (owner, name, member._accessor)
        for owner in ("DataFrame", "Series", "Index")
        for name in getattr(pandas, owner)._accessors
        if scope.is_own(getattr(member := vars(getattr(pandas, owner)).get(name), "_accessor", None))
    ] or None


@_reads("matplotlib", "matplotlib's rcParams", lambda module, changed: module.rcParams.update(changed))
def _rc_params(matplotlib: Any, scope: SaveScope) -> object:
    first = dict(dict.items(matplotlib.rcParamsOrig))
    changed = {name: value for name, value in dict.items(matplotlib.rcParams) if value != first.get(name)}
    return {name: value for name, value in changed.items() if name != "backend"} or None


@_reads("matplotlib.colors", "matplotlib's colour codes", lambda module, codes: _set_colours(module, codes))
def _colours(colors: Any, scope: SaveScope) -> object:
    """Reads matplotlib's named colours, as seaborn's themes change what "b" and the others mean."""
    named = colors.get_named_colors_mapping()
    return {code: named[code] for code, usual in colors.BASE_COLORS.items() if named[code] != usual} or None


def _set_colours(colors: Any, codes: dict[str, object]) -> None:
    for code, colour in codes.items():
        colors.get_named_colors_mapping()[code] = colour


def _set_colour_maps(matplotlib: Any, maps: dict[str, Any]) -> None:
    for name, colour_map in maps.items():
        if name not in matplotlib.colormaps:
            matplotlib.colormaps.register(colour_map, name=name)


@_reads("matplotlib", "the colour maps registered with matplotlib", _set_colour_maps)
def _colour_maps(matplotlib: Any, scope: SaveScope) -> object:
    known = matplotlib.colormaps
    usual = {*known._builtin_cmaps, *getattr(sys.modules.get("seaborn.cm"), "__dict__", ())}
    return {name: known[name] for name in known if name not in usual} or None


def _open_figures(pyplot: Any, value: tuple[list[tuple[int, Any]], list[object]]) -> None:
    managers = imported("matplotlib._pylab_helpers").Gcf
    for number, figure in value[0]:  # the current one is the last
        is_stale = figure.stale
        managers._set_new_active_manager(figure.canvas.manager_class(figure.canvas, number))
        figure.stale = is_stale
    sys.modules[f"{_INTERPRETER}.display.figures"].shown[:] = value[1]


@_reads("matplotlib.pyplot", "pyplot's open figures", _open_figures)
def _figures(pyplot: Any, scope: SaveScope) -> object:
    managers = sys.modules["matplotlib._pylab_helpers"].Gcf.figs
    figures = [(number, manager.canvas.figure) for number, manager in managers.items()]
    shown = sys.modules[f"{_INTERPRETER}.display.figures"].shown
    return (figures, shown) if figures or shown else None


@_reads("plotly.io", "plotly's default template", lambda io, name: setattr(io.templates, "default", name))
def _template(io: Any, scope: SaveScope) -> object:
    return io.templates.default if "plotly.io._templates" in sys.modules else None


@_reads("polars", "polars' configuration", lambda polars, text: polars.Config.load(text))
def _polars_configuration(polars: Any, scope: SaveScope) -> object:
    return polars.Config.save()


@_reads("duckdb", "duckdb's default connection", lambda duckdb, made: duckdb.set_default_connection(made))
def _default_connection(duckdb: Any, scope: SaveScope) -> object:
    return duck.default_connection(duckdb)


# It is read after all else has been pickled, and written after the generators' states.
_SETTINGS[generators.ENTRY.owner, generators.ENTRY.name] = generators.read, generators.write
