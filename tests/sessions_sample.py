"""A session with one of each kind of thing that is saved, and what must hold once it is loaded."""

from sandbox.host.saver import Saver

SETUP = """
import abc, collections, dataclasses, enum, functools, os, random, sys, xml.etree.ElementTree, xml
from random import random as draw
os.makedirs("lib/empty"); open("lib/mine.py", "w").write("def three(): return 3"); os.chmod("lib/mine.py", 0o440)
os.utime("lib/mine.py", ns=(7, 7)); os.symlink("lib/mine.py", "link"); open("销量.bin", "wb").write(bytes(range(256)))
sys.path.append(os.path.abspath("lib")); import mine
os.environ["UNIT"] = "euro"
rate = 2
def scaled(n, by=1): return n * rate * by
def counter():
    count = 0
    def up():
        nonlocal count
        count += 1
        return count
    return up, lambda: count
up, seen = counter(); up()
half, twice = lambda n: n / 2, lambda n: n * 2
@functools.cache
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...
    @functools.cached_property
    def name(self): return type(self).__name__
class Square(Shape):
    def __init__(self, side):
        super().__init__()
        self.side = side
    def area(self): return self.side ** 2
@dataclasses.dataclass(frozen=True, order=True)
class Point:
    x: int
    tags: tuple = dataclasses.field(default_factory=tuple)
class Colour(enum.Enum):
    RED = 1
Pair = collections.namedtuple("Pair", "a b", defaults=[0])
square, points, colour, pair = Square(3), {Point(1)}, Colour.RED, Pair(1)
a = [1]; b = a; both = {"a": a}; a.append(a)
numbers = (n for n in range(3)); holder = [a, numbers]
random.seed(1); os.chdir("lib")
"""
MISSING = {"numbers", "holder"}
CHECKS = {
    "a is b is both['a'] is a[1]": "True",
    "rate = 10\nscaled(2), half(4), twice(4), fib(30)": "(20, 2.0, 8, 832040)",
    "up(), seen()": "(2, 2)",
    "square.area(), isinstance(square, Square), Square(2).name": "(9, True, 'Square')",
    "Point(1) in points, Point(1) < Point(2), dataclasses.replace(Point(1), x=5)": "(True, True, Point(x=5, tags=()))",
    "colour is Colour.RED is Colour(1), pair._replace(a=4), Pair(2)": "(True, Pair(a=4, b=0), Pair(a=2, b=0))",
    "draw(), random.random()": "(0.13436424411240122, 0.8474337369372327)",
    "mine.three(), xml.etree.ElementTree.fromstring('<a/>').tag, os.environ['UNIT']": "(3, 'a', 'euro')",
    "sorted(os.listdir()), os.readlink('../link'), oct((s := os.stat('mine.py')).st_mode), s.st_mtime_ns": "(['empty', 'mine.py'], 'lib/mine.py', '0o100440', 7)",
    "open('../销量.bin', 'rb').read() == bytes(range(256))": "True",
}  # fmt: skip

# What the second format added.
SECOND_SETUP = """
import decimal, sqlite3, tempfile, numpy as np, pandas as pd
decimal.getcontext().prec = 3; mine.LIMIT = 5; pd.set_option("display.precision", 2)
grid = np.zeros((100, 100), order="F"); columns = [grid[:, 1]]
df = pd.DataFrame({"x": [1.0, 2.0], "kind": pd.Categorical(["a", "b"])}); kind = df["kind"]
db = sqlite3.connect(":memory:"); db.execute("create table t(a)"); cursor = db.execute("insert into t values (1)")
log = open(path := tempfile.mkdtemp() + "/log", "w"); log.write("a"); os.link(path, path + "2")
"""
SECOND_CHECKS = {
    "str(decimal.Decimal(1) / 3), mine.LIMIT, pd.get_option('display.precision')": "('0.333', 5, 2)",
    "columns[0][:] = 1; df.loc[0, 'kind'] = 'b'; int(grid.sum()), kind[0]": "(100, 'a')",
    "rows = cursor.execute('select a from t').fetchall(); db.rollback(); rows, db.execute('select a from t').fetchall()": "([(1,)], [])",
    "log.write('b'); log.close(); open(path + '2').read()": "'ab'",
}  # fmt: skip


class Memory(dict):
    """Blocks in a dict."""

    has, put, get = dict.__contains__, dict.__setitem__, dict.__getitem__


def restore(box, state, blocks):
    """Loads a state into a new sandbox, and returns how it differs."""
    with box.core.connection.turn():
        return Saver(box.core.connection, box.limits).restore(state, blocks, keep_files=True)
