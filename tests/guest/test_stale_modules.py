"""`import` keeps a module that it has loaded, and the observation says when its file has moved on."""

import re


def note_of(box, code):
    result = box.python(code)
    assert result.ok and result.error is None, result.observation
    return next((note for note in result.notes if "since" in note and note in result.observation), None)


def test_a_rewritten_module_is_named_with_the_code_that_reloads_it(box):
    box.write_file("pkg/__init__.py", "from .api import answer")
    box.write_file("pkg/api.py", "from helper import answer")
    box.write_file("helper.py", "answer = 1")
    box.write_file("apart.py", "")
    assert note_of(box, "import pkg, apart") is None
    box.write_file("helper.py", "answer = 1")
    assert note_of(box, "import pkg") is None

    box.write_file("helper.py", "answer = 2")
    assert note_of(box, "import apart, json") is note_of(box, "pkg.answer") is None
    for code in ("import helper as h", "from helper import answer", "import pkg.api", "from pkg import *"):
        assert (note := note_of(box, code)).startswith("helper.py has changed since it was imported")
    assert box.python("answer").value == "1"
    assert note_of(box, "import importlib\nimportlib.reload(pkg)").startswith("helper.py")

    assert note_of(box, re.search("run `(.*?)`", note)[1]) is None
    assert box.python("from pkg import answer\nanswer").observation == "2"

    twice = "for n in (1, 2):\n    open('quick.py', 'w').write(f'n = {n}')\n    import quick"
    assert note_of(box, twice).startswith("quick.py has changed")


def test_a_restored_module_is_still_known_to_be_stale(any_box):
    any_box.write_file("early.py", "x = 1")
    any_box.write_file("late.py", "x = 1")
    any_box.python("import early, late")
    any_box.write_file("early.py", "x = 2")
    with any_box.fork() as twin:
        assert note_of(twin, "import early, late").startswith("early.py has changed")
        twin.write_file("late.py", "x = 2")
        assert note_of(twin, "import late").startswith("late.py has changed")
