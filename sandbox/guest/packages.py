"""Which libraries a model is told of, and which modules the restricted backend lets a snippet import."""

import sys
from importlib.machinery import PathFinder

from .frames import Message


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LIBRARIES = _names("""
    numpy pandas matplotlib openpyxl scipy sympy sklearn statsmodels seaborn networkx polars pyarrow duckdb
    PIL xlrd xlsxwriter docx pypdf bs4 lxml yaml jieba tabulate dateutil
""")
# With no kernel lock: modules that only compute, and that look up no attribute by a name given to them.
STRICT = _names("""
    __future__ base64 bisect calendar cmath collections collections.abc csv datetime decimal fractions
    hashlib heapq itertools json math random re statistics textwrap time unicodedata
""")
# Under the lock. Left out are the network, foreign functions, debuggers, installers and windows.
WIDE = LIBRARIES | _names("""
    __future__ __main__ abc argparse array ast asyncio atexit base64 binascii bisect builtins bz2 calendar
    cmath codecs collections colorsys concurrent configparser contextlib contextvars copy copyreg cProfile
    csv dataclasses datetime decimal difflib dis doctest email encodings enum errno faulthandler fcntl
    filecmp fileinput fnmatch fractions functools gc getpass gettext glob graphlib gzip hashlib heapq hmac
    html importlib inspect io ipaddress itertools json keyword linecache locale logging lzma math mimetypes
    mmap multiprocessing ntpath numbers operator os pathlib pickle pkgutil platform plistlib posixpath
    pprint pstats queue quopri random re reprlib resource sched secrets select selectors shelve shlex shutil
    signal sqlite3 stat statistics string struct subprocess sys sysconfig tarfile tempfile textwrap
    threading time timeit token tokenize tomllib traceback tracemalloc types typing unicodedata unittest
    urllib.parse uuid warnings wave weakref xml zipfile zlib zoneinfo mpl_toolkits pylab cycler mpmath pytz
    typing_extensions cmd dbm getopt grp http.cookies http.HTTPMethod http.HTTPStatus mailbox marshal
    optparse profile pwd stringprep symtable this
""")
_SEARCH_PATH = list(sys.path)


def notable(config: Message) -> list[str]:
    if config["language"] == "strict":
        return []
    return sorted(name for name in LIBRARIES if PathFinder.find_spec(name, _SEARCH_PATH))
