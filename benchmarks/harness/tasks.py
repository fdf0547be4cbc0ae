"""The benchmark's tasks. The data and shell tasks are model-written, and their answers are computed."""

import json
import random
import re
import statistics
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from pathlib import Path

STEPS = 3  # replies that may run code; one more reply may answer
REPLY_TOKENS = 256


@dataclass(frozen=True)
class Task:
    id: str
    question: str
    expected: float | str
    files: dict[str, str] = field(default_factory=dict)
    rivals: tuple[str, ...] = ()  # the other names that a text answer could have been

    def is_right(self, answer: str) -> bool:
        """A name must come before any rival. A number must be the last one that the question did not give."""
        if isinstance(self.expected, str):
            named = re.search(
                "|".join(rf"\b{re.escape(n)}\b" for n in (self.expected, *self.rivals)), answer, re.I
            )
            return bool(named) and named[0].lower() == self.expected.lower()
        given = set(numbers_in(self.question)) - {self.expected}
        stated = [number for number in numbers_in(answer) if number not in given]
        return bool(stated) and abs(stated[-1] - self.expected) < 0.011


def numbers_in(text: str) -> list[float]:
    return [float(found.replace(",", "")) for found in re.findall(r"-?\d+(?:,\d{3})*(?:\.\d+)?", text)]


def _csv(header: str, rows: list[tuple[object, ...]], separator: str = ",") -> str:
    return "".join(separator.join(map(str, row)) + "\n" for row in [header.split(), *rows])


def gsm8k(folder: Path, numbers: range) -> list[Task]:
    lines = (folder / "train-200.jsonl").read_text(encoding="utf-8").splitlines()
    problems = {number: json.loads(lines[number]) for number in numbers}
    return [Task(f"gsm8k-{n}", p["question"], numbers_in(p["answer"])[-1]) for n, p in problems.items()]


def reported() -> list[Task]:
    rng = random.Random(1)
    regions, teams = ("north", "south", "east", "west"), ("design", "legal", "support")
    names = (
        "Amara",
        "Boris",
        "Chen",
        "Dalia",
        "Emeka",
        "Freya",
        "Goran",
        "Hana",
        "Ivo",
        "Jun",
        "Kofi",
        "Lena",
    )
    orders = [(n, rng.choice(regions), rng.randint(1, 9), rng.randint(5, 80)) for n in range(1, 61)]
    staff = [
        (name, rng.choice(teams), rng.randint(22, 64), rng.randrange(30000, 90000, 50)) for name in names
    ]
    rain = [(date(2024, 3, 1) + timedelta(n), rng.randint(0, 30)) for n in range(45)]
    books = [
        {"title": f"Book {n}", "pages": rng.randint(80, 700), "lent": rng.random() < 0.4} for n in range(25)
    ]
    log = [
        f"{rng.choice(['INFO', 'INFO', 'WARN', 'ERROR'])} worker {rng.randint(1, 9)} ticked"
        for _ in range(137)
    ]
    colours = ("red", "green", "blue", "amber", "violet", "teal", "grey")
    words = rng.choices(colours, weights=range(1, 8), k=210)
    readings = [rng.randint(-50, 950) for _ in range(41)]
    sizes = {
        "alpha.txt": 300,
        "beta.txt": 2100,
        "gamma.md": 900,
        "delta.txt": 40,
        "omega.md": 1500,
        "zeta.ini": 70,
    }
    files = {
        "orders.csv": _csv("id region quantity price", orders),
        "staff.csv": _csv("name team age salary", staff),
        "rain.csv": _csv("day millimetres", rain, ";"),
        "books.json": json.dumps(books, indent=1),
        "app.log": "\n".join(log) + "\n",
        "colours.txt": "\n".join(words) + "\n",
        "readings.txt": "".join(f"{reading}\n" for reading in readings),
    }
    folder = {name: "note\n" * (size // 5) for name, size in sizes.items()}
    units = Counter(region for _, region, quantity, _ in orders for _ in range(quantity))
    rows: list[tuple[str, float | str, tuple[str, ...]]] = [
        ("What is the total quantity in orders.csv?", sum(o[2] for o in orders), ()),
        (
            "What is the total revenue (quantity times price) in orders.csv?",
            sum(o[2] * o[3] for o in orders),
            (),
        ),
        ("How many orders in orders.csv are from the west region?", sum(o[1] == "west" for o in orders), ()),
        ("Which region has the largest total quantity in orders.csv?", units.most_common(1)[0][0], regions),
        ("Who has the highest salary in staff.csv?", max(staff, key=lambda s: s[3])[0], names),
        ("What is the average age in staff.csv?", statistics.mean(s[2] for s in staff), ()),
        ("How many people in staff.csv are older than 40?", sum(s[2] > 40 for s in staff), ()),
        ("staff.csv 里 salary 的最小值是多少？", min(s[3] for s in staff), ()),
        ("How many millimetres of rain fell in total, according to rain.csv?", sum(r[1] for r in rain), ()),
        ("How many pages do the books in books.json have in total?", sum(b["pages"] for b in books), ()),
        ("How many of the books in books.json are lent?", sum(b["lent"] for b in books), ()),
        ("What is the median of the numbers in readings.txt?", statistics.median(readings), ()),
        ("How many lines does app.log have?", len(log), ()),
        ("How many lines of app.log contain ERROR?", sum("ERROR" in line for line in log), ()),
        ("How many different words are in colours.txt?", len(set(words)), ()),
        ("Which word is the most frequent in colours.txt?", Counter(words).most_common(1)[0][0], colours),
        ("What is the number on the last line of readings.txt?", readings[-1], ()),
        ("How many .txt files are in the current directory?", sum(n.endswith(".txt") for n in sizes), ()),
        (
            "Which file in the current directory is the largest?",
            max(sizes, key=sizes.__getitem__),
            tuple(sizes),
        ),
        ("What is the total size in bytes of the files in the current directory?", sum(sizes.values()), ()),
    ]
    return [_task(f"data-{n}", *row, files, folder) for n, row in enumerate(rows)]


def in_chinese() -> list[Task]:
    """Some of the reported tasks whose answer is a number, asked in Chinese."""
    questions = {
        0: "orders.csv 里 quantity 的总和是多少？",
        1: "orders.csv 的总收入（quantity 乘以 price）是多少？",
        2: "orders.csv 里有多少订单来自 west 地区？",
        5: "staff.csv 里的平均年龄是多少？",
        6: "staff.csv 里有多少人超过 40 岁？",
        8: "根据 rain.csv，一共下了多少毫米的雨？",
        9: "books.json 里的书一共有多少页？",
        12: "app.log 有多少行？",
    }
    tasks = reported()
    return [replace(tasks[n], id=f"chinese-{n}", question=question) for n, question in questions.items()]


def for_tuning() -> list[Task]:
    """Other questions on other files. Prompts are tuned on these, and never on the reported tasks."""
    rng = random.Random(2)
    cities = ("Lima", "Oslo", "Pune", "Riga")
    trips = [(rng.choice(cities), rng.randint(3, 400), rng.randint(1, 5)) for _ in range(50)]
    stock = [(f"part{chr(97 + n)}", rng.randint(1, 99)) for n in range(20)]
    poem = [" ".join(rng.choices(["sea", "wind", "stone", "light"], k=rng.randint(2, 7))) for _ in range(33)]
    scores = {city: rng.randint(10, 99) for city in cities}
    files = {
        "trips.csv": _csv("city km riders", trips),
        "stock.csv": "Stock list\n\n" + _csv("part count", stock, ";"),
        "poem.txt": "\n".join(poem) + "\n",
        "scores.json": json.dumps(scores, indent=1),
    }
    folder = dict.fromkeys(("a.py", "b.py", "lib/c.py", "lib/d.cfg", "e.cfg"), "x = 1\n")
    rows: list[tuple[str, float | str, tuple[str, ...]]] = [
        ("Add up the km column of trips.csv.", sum(t[1] for t in trips), ()),
        (
            "How long is the longest trip to Oslo in trips.csv?",
            max(t[1] for t in trips if t[0] == "Oslo"),
            (),
        ),
        ("trips.csv 中 riders 一共是多少？", sum(t[2] for t in trips), ()),
        ("What is the sum of count in stock.csv?", sum(s[1] for s in stock), ()),
        ("Count the words in poem.txt.", sum(len(line.split()) for line in poem), ()),
        ("How many lines of poem.txt start with sea?", sum(line.startswith("sea") for line in poem), ()),
        ("Which city has the lowest score in scores.json?", min(scores, key=scores.__getitem__), cities),
        ("Count the Python files here, subfolders included.", 3, ()),
    ]
    return [_task(f"tuning-{n}", *row, files, folder) for n, row in enumerate(rows)]


def _task(
    name: str,
    question: str,
    expected: float | str,
    rivals: tuple[str, ...],
    files: dict[str, str],
    folder: dict[str, str],
) -> Task:
    """The task gets the file that its question names, or else the folder."""
    return Task(
        name, question, expected, {n: text for n, text in files.items() if n in question} or folder, rivals
    )
