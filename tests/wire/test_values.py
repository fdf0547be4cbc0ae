import collections
import contextlib
import enum
import io
import ipaddress
import json
import random
import sqlite3
import sys
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from sandbox.host.arguments import Arguments
from sandbox.wire.values import of_pandas
from sandbox.wire.values.codec import Encoded, decode
from sandbox.wire.values.stream import CannotCross, TooLarge, Writer

OSLO = ZoneInfo("Europe/Oslo")
Point = collections.namedtuple("Point", "x count")
MAX = 64 << 20
VIEW = pa.string_view() if int(pa.__version__.partition(".")[0]) >= 18 else pa.large_string()


def bytes_of(value):
    return b"".join(Encoded(value, MAX).pieces(1000))


def read(data):
    pieces = (data[start : start + 999] for start in range(0, len(data), 999))
    return decode(pieces, len(data), Writer(MAX).charge)


def crossed(value):
    back = read(bytes_of(value))
    shown = Arguments([back], {})  # whatever crosses can be put to a person, who may leave it as it is
    assert shown.edited(shown.text, lambda size: None).text == shown.text
    return back


def forged(tree, raw=b""):
    text = (tree if isinstance(tree, str) else json.dumps(tree)).encode()
    return len(text).to_bytes(8) + text + raw


STANDARD = [
    *(None, True, 1, -(2**63) - 1, -0.0, 0.1, float("nan"), float("-inf"), 1 - 2j, Fraction(-1, 3)),
    *("", "北京\0\ud800", "é" * 2000, b"", b"\0\xff", bytearray(b"a"), UUID(int=5)),
    *map(Decimal, ("1.10", "-0", "NaN", "-Infinity", "1E+30", "0." + "3" * 60)),
    *(date.min, datetime.max, time(1, 2, 3, 4), time(1, tzinfo=OSLO), time(1, fold=1, tzinfo=UTC)),
    *(datetime(2024, 10, 27, 2, 30, fold=fold, tzinfo=OSLO) for fold in (0, 1)),
    datetime(2024, 3, 31, 2, 30, tzinfo=OSLO),
    datetime(2024, 1, 1, tzinfo=UTC),
    datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=-3, seconds=1), "Odd [one]")),
    *(timedelta.max, timedelta(microseconds=-1), ipaddress.ip_interface("::1/64"), ipaddress.ip_address(1)),
    *((), (1, [2, (3,)]), {1}, frozenset({(1, 2)}), {}, {1: "a", (2, None): {date.max: 3}}, {"$type": "int"}),
    *(collections.OrderedDict(a=1), collections.Counter("aab"), collections.deque([1], 3), Point(1, b"2")),
]


@pytest.mark.parametrize("form", [lambda it: it, lambda it: [it] * 20, lambda it: [None, it] * 20])
def test_the_standard_librarys_values_keep_their_types_alone_and_in_columns(form):
    for value in map(form, STANDARD):
        assert repr(crossed(value)) == repr(value)
    assert crossed(form(-(7**9000))) == form(-(7**9000))


def test_two_surrogates_do_not_become_one_character():
    pair = "\ud83d" + "\ude00"
    for value in (pair, {pair: 1}, [{pair: pair}] * 20):
        assert read(bytes_of(value)) == value


def test_a_table_with_no_columns_keeps_its_number_of_rows():
    for make in (pa.table, pa.record_batch):
        assert crossed(make({"a": [1, 2]}).select([])).shape == (2, 0)


def test_rows_that_only_look_alike_stay_as_they_are():
    for first, second in [
        ({"a": 1, "b": 2}, {"b": 1, "a": 2}),
        ({1: 0}, {True: 0}),
        ((1, 2), (1,)),
        ((1,), (1.0,)),
        ((1,), (True,)),
        ([1], (1,)),
        (Point(1, 2), (1, 2)),
    ]:
        assert repr(crossed([first, second] * 20)) == repr([first, second] * 20)


def test_subclasses_go_as_their_bases():
    colour, size = enum.StrEnum("Colour", "red"), enum.IntEnum("Size", "small")
    given = [colour.red, size.small, collections.defaultdict(list, a=[]), memoryview(b"abcd")[::2]]
    assert repr(crossed(given)) == "['red', 1, {'a': []}, b'ac']"


def test_a_drivers_rows_keep_their_names():
    sqlalchemy = pytest.importorskip("sqlalchemy")
    query = "select 1 as id, x'00' as \"count(*)\""
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        plain, other = database.execute(query).fetchone(), database.execute("select 1 a, 2 b").fetchone()
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as connection:
        alchemical = connection.execute(sqlalchemy.text(query)).one()
    engine.dispose()
    for given in plain, alchemical:
        for row in crossed(given), crossed([given] * 20)[-1]:
            assert row == (1, b"\0") and row.id == row["ID"] == row[0] == 1
            assert dict(row) == row._mapping == {"id": 1, "count(*)": b"\0"}
        assert list(pd.DataFrame(crossed([given] * 20))) == ["id", "count(*)"]
    assert crossed([plain, other] * 10)[1].keys() == ["a", "b"]
    assert crossed(alchemical._mapping) == {"id": 1, "count(*)": b"\0"}


def test_zones_of_other_libraries_keep_the_instant_and_the_zone():
    from dateutil import tz

    moment = datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=tz.gettz("Europe/Oslo"))
    assert repr(crossed(moment)) == repr(moment.replace(tzinfo=OSLO))
    assert crossed(datetime(2024, 1, 1, tzinfo=tz.tzutc())).tzinfo == UTC


NUMPY = [
    *(np.int8(-1), np.uint64(2**64 - 1), np.float32(0.1), np.float64("nan"), np.True_, np.complex64(1j)),
    *(
        np.str_("a"),
        np.bytes_(b"a"),
        np.datetime64(1, "ns"),
        np.datetime64("NaT", "s"),
        np.timedelta64(3, "D"),
    ),
    *(np.array(5), np.empty((0, 3)), np.arange(12, dtype=">i2").reshape(3, 4).T[::2], np.array(["é", "bc"])),
    *(np.array([[Decimal(1), None]]), np.array([(1,), [2, 3]], object), np.array(["2024"], "M8[D]")),
    np.array([(1, [2, 3], "a")], [("n", "i1"), ("pair", "f4", 2), ("any", "O")]),
    np.array([(1, 2.0)], "i4,f8")[0],
    np.ma.array([1, 2], mask=[0, 1]),
    np.rec.array([(1, 2.0)]),
]


def test_numpys_values_keep_their_types():
    for value in NUMPY:
        back = crossed(value)
        assert (type(back), back.dtype, back.shape) == (type(value), value.dtype, value.shape)
        assert repr(back) == repr(value)
    assert crossed(np.arange(3)).flags.writeable


def wide_frame():
    moments = pd.to_datetime(["2024-10-27 00:30", None, "2024-10-27 01:30"])
    columns = {
        "int": np.int16([1, 2, 3]),
        "float": [0.1, np.nan, np.inf],
        "text": ["a", None, "北京"],
        "objects": pd.Series(["a", None, np.nan], dtype=object),
        "only text": pd.Series(["a", "b", "c"], dtype=object),
        "only moments": pd.Series([datetime(2024, 1, 1)] * 3, dtype=object),
        "decimal": [Decimal("1.10"), None, Decimal("2")],
        "category": pd.Categorical(["b", None, "a"], ["b", "a", "c"], ordered=True),
        "cut": pd.cut([1, 2, 3], 2),
        "naive": moments.as_unit("s"),
        "zoned": moments.tz_localize(UTC).tz_convert(OSLO),
        "span": moments - moments[0],
        "period": moments.to_period("M"),
        "interval": pd.interval_range(0, 3),
        **{name: pd.array([1, None, 0], name) for name in ("Int64", "UInt8", "Float32", "boolean")},
        **{name: pd.array(["a", None, ""], name) for name in ("string[python]", "string[pyarrow]")},
        "arrow": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
    }
    return pd.DataFrame(columns)


def test_frames_keep_their_indexes_and_types():
    frame = wide_frame()
    frame.attrs["unit"] = Decimal(1)
    frames = [frame, frame[1:], frame[:0], frame[[]], frame[["int", "int"]], pd.DataFrame(), frame[["int"]].T]
    frames += [
        frame.set_index(name) for name in ("text", "only text", "zoned", "category", ["int", "period"])
    ]
    frames += [frame[["int"]].set_axis(pd.date_range("2024", periods=3, freq="W", tz=OSLO, name=1))]
    frames += [frame.groupby("text").agg({"int": ["min", "max"]}), pd.DataFrame(np.eye(120))]
    for given in frames:
        pd.testing.assert_frame_equal(back := crossed(given), given, check_exact=True, check_index_type=True)
        assert back.attrs == given.attrs
    for _, series in frame.items():
        pd.testing.assert_series_equal(crossed(series), series, check_exact=True)
        pd.testing.assert_extension_array_equal(crossed(series.array), series.array)
        assert repr(crossed(list(series))) == repr(list(series))
    back = crossed(frame.drop(columns="arrow"))
    back.iloc[0] = back.iloc[2]  # nothing is read-only


def test_text_columns_need_no_pyarrow_to_be_read(monkeypatch):
    monkeypatch.setattr(of_pandas, "find_spec", lambda name: None)
    back = crossed([pd.Series(["x", "北京", None, ""], dtype="string[pyarrow]")[1:], b"after"])
    assert back[0].tolist() == ["北京", pd.NA, ""] and back[0].dtype.storage == "python"
    assert back[1] == b"after"


def wide_table():
    columns = [
        pa.array([True, None, False]),
        pa.nulls(3),
        pa.array(["a", None, "北京"]),
        pa.array([b"a", b"", b"c"], pa.large_binary()),
        pa.array([b"ab", None, b"cd"], pa.binary(2)),
        pa.array([Decimal("1.10"), None, Decimal(2)]),
        pa.array([1, None, 3], pa.timestamp("ns", "Europe/Oslo")),
        pa.array([date.min, date.max, None]),
        pa.array([[1], None, [2, None]]),
        pa.array([[1, 2], [3, 4], None], pa.list_(pa.int8(), 2)),
        pa.array([{"a": 1, "b": ["x"]}, None, {"a": None, "b": []}]),
        pa.array([[("k", 1)], None, [("l", None)]], pa.map_(pa.string(), pa.int8())),
        pa.array(["a", None, "a"]).dictionary_encode(),
        pa.array(["a" * 20, None, "b"], VIEW),
    ]
    return pa.table(columns, [str(column.type) for column in columns], metadata={b"k": b"\xff"})


def test_arrows_values_keep_their_types():
    table = wide_table()
    for given in table, table[1:], table[:1], table[:0], pa.concat_tables([table] * 2), table.to_batches()[0]:
        assert crossed(given).equals(given, check_metadata=True)
    for given in table[2], table[8].chunk(0), table[5][0]:
        assert type(back := crossed(given)) is type(given) and back.equals(given)


def test_polars_values_keep_their_types():
    pl = pytest.importorskip("polars")
    frame = pl.from_arrow(wide_table().replace_schema_metadata()).with_columns(
        pl.Series("enum", ["b", None, "a"], pl.Enum(["b", "a", "c"])), pl.Series("", [time(1)] * 3)
    )
    for given in frame, frame[1:], frame[:0], pl.DataFrame():
        assert (back := crossed(given)).equals(given) and back.schema == given.schema
    assert crossed(pl.Series([1, None])).equals(pl.Series([1, None]), check_names=True, check_dtypes=True)
    for odd in frame.lazy(), pl.Series([object()]):
        with pytest.raises(CannotCross):
            crossed(odd)


def test_what_was_sliced_off_or_masked_stays_behind():
    secret = int.from_bytes(b"withheld", "little")
    numbers, texts = pa.array([1, secret]), pa.array(["a", "withheld", "b"])
    frame = pd.DataFrame({"a": ["x", "withheld"], "b": pd.array([1, secret])})
    for value in [
        *(numbers[:1], texts[:1], texts[2:], texts.cast(VIEW)[:1], pa.array([[1], [secret]])[:1]),
        pa.Array.from_buffers(pa.int64(), 2, [pa.py_buffer(b"\1"), numbers.buffers()[1]]),
        *(frame[:1], frame.set_index(["a", "b"])[:1], frame.b.where(frame.b == 1)),
        np.ma.array([1, secret], mask=[0, 1]),
    ]:
        assert b"withheld" not in bytes_of(value)


def test_a_value_that_cannot_cross_is_named():
    (loop := []).append(loop)
    for value, named in [
        ({"a": [object()]}, "type object"),
        ((n for n in ()), "Make a list"),
        (loop, "holds itself"),
        (np.longdouble(1), "astype"),
        (memoryview(np.arange(2.0)), "flat view"),
        (pd.DataFrame({"price": [len]}), "column 'price'"),
        (pd.Series([0], dtype="Sparse[int]"), "Sparse"),
        (pa.Table.from_pandas(wide_frame()[["period"]]), "extension"),
    ]:
        with pytest.raises(CannotCross, match=named):
            bytes_of(value)
    for large in np.broadcast_to(0, (10**6, 10**6)), ["x" * 10**6] * 10**5, [[0] * 10**4] * 10**4:
        with pytest.raises(TooLarge, match="64 MB"):
            bytes_of(large)


def test_the_deepest_value_that_can_be_written_can_be_read():
    value = 0
    for _ in range(200):
        value = (value,)
    assert crossed(value) == value


def arrow(kind, **chunk):
    return {"$type": "pyarrow.Array", "type": kind, "chunks": [{"has_nulls": False, **chunk}]}


def test_forged_values_are_refused_before_they_cost_anything():
    field, nulls = ["a", ["null"], True, {}], {"length": 1}
    entries = {"length": 1, "has_nulls": False, "children": [nulls, nulls]}
    extension = ["a", ["int8"], True, {"ARROW:extension:name": "arrow.py_extension_type"}]
    one_hash = [n * sys.hash_info.modulus for n in range(4000)]
    for data, named in [
        (forged("[" * 450 + "]" * 450), "nested"),
        (forged("[" + "[]," * 10**6 + "0]"), "memory"),
        (forged({"$type": "os.system"}), "unknown kind"),
        (forged({"$type": "bytes", "size": 10**8}), "more bytes"),
        (forged(1, b"x"), "left over"),
        (forged({"$type": "set", "items": one_hash}), "same hash"),
        (forged({"$type": "Decimal", "value": "1e999999"}), "places"),
        (forged({"$type": "tzinfo", "value": "../zone"}), "isoformat"),
        (forged({"$type": "numpy.ndarray", "shape": [1], "dtype": "|O"}, bytes(8)), "unknown type"),
        (forged({"$type": "numpy.ndarray", "shape": [10**12, 0], "dtype": "<i8"}), "memory"),
        (forged({"$type": "numpy.ndarray", "shape": [1], "dtype": "<U1"}, b"\xff" * 4), "no str"),
        (forged({"$type": "pandas.RangeIndex", "names": [None], "range": [10**12]}), "memory"),
        (forged(arrow(["null"], length=10**12)), "memory"),
        (forged(arrow(["string"], length=1, size=1), np.int32([0, 9]).tobytes() + b"a"), "(?i)offset"),
        (forged(arrow(["string"], length=1, size=1), np.int32([0, 1]).tobytes() + b"\xff"), "UTF8"),
        (forged(arrow(["struct", [extension]], length=0)), "extension"),
        (
            forged(
                arrow(["map", ["k", ["null"], False, {}], field, False], length=1, children=[entries]),
                np.int32([0, 1]).tobytes(),
            ),
            "(?i)null",
        ),
    ]:
        with pytest.raises((ValueError, TypeError), match=named):
            read(data)


def test_damaged_bytes_give_an_error_or_a_sound_value():
    chance, refused = random.Random(1), 0
    for value in STANDARD, NUMPY, wide_frame(), wide_table():
        data = bytes_of(value)
        text_end = 8 + int.from_bytes(data[:8])
        places = [at for at in range(8, len(data)) if at >= text_end or data[at : at + 1].isdigit()]
        for at in chance.sample(places, 60):
            byte = chance.choice(b"0123456789") if at < text_end else chance.randrange(256)
            try:
                back = read(data[:at] + bytes([byte]) + data[at + 1 :])
            except Exception:
                refused += 1
            else:
                assert type(back) is type(value)
                if isinstance(back, pa.Table):
                    back.validate(full=True)
    assert refused > 20


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "I;16", "F"])
def test_an_image_keeps_its_pixels(mode):
    image = Image.frombytes("RGBA", (5, 3), bytes(range(0, 240, 4))).convert(mode)
    back = crossed(image)
    assert (back.mode, back.size, back.tobytes()) == (mode, (5, 3), image.tobytes())
    assert back.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


@pytest.mark.parametrize("format", ["GIF", "PNG"])
def test_an_image_from_a_file_keeps_its_palette_and_transparency(format):
    Image.frombytes("RGB", (5, 3), bytes(range(45))).quantize(4).save(
        file := io.BytesIO(), format, transparency=1
    )
    back = crossed(Image.open(file)).convert("RGBA")
    assert back.tobytes() == Image.open(file).convert("RGBA").tobytes()
    assert back.getchannel("A").getextrema() == (0, 255)


@pytest.mark.parametrize(("width", "height"), [(4000, 4000), (0, 10_000_000), (-1, 1)])
def test_an_image_that_claims_more_than_it_has_is_refused(width, height):
    node = {"$type": "image", "mode": "L", "width": width, "height": height, "size": 1}
    with pytest.raises(ValueError, match=r"more pixels|memory|no count"):
        read(forged(node | {"palette": None, "transparency": None}, b"x"))
