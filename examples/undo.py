"""Undo a step, try another way beside it, and come back to the work later."""

import tempfile
from pathlib import Path

from sandbox import Sandbox

with tempfile.TemporaryDirectory() as folder, Sandbox(files=[Path(__file__).with_name("sales.csv")]) as box:
    box.python("import csv, os\nrows = list(csv.DictReader(open('sales.csv')))")
    mark = box.checkpoint()
    box.python("rows.clear(); os.remove('sales.csv')")
    box.rewind(mark)
    print("after the rewind:", box.python("len(rows), os.listdir()").value)

    with box.fork() as twin:
        print("the twin:", twin.python("del rows[1:]; len(rows)").value)

    box.save(Path(folder, "work.sandcell"))
    with Sandbox.load(Path(folder, "work.sandcell")) as later:
        print("loaded:", later.python("len(rows)").value)
