"""The modules that the restricted backend lets a snippet import."""

from ...libraries import LIBRARIES

# Left out are the network, foreign functions, debuggers, installers and windows.
_OTHERS = """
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
    optparse profile pwd stringprep symtable this annotationlib compression joblib
    charset_normalizer pdfminer pypdfium2 python_calamine
"""
ALLOWED = frozenset([*LIBRARIES, *_OTHERS.split()])
