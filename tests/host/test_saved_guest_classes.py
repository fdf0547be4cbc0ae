"""A saved session names the guest's own exceptions by module, and released versions had other modules."""

from support import need

from sandbox import Sandbox

CATCH = """
try: import ctypes
except ImportError as error: refused_import = error
try: getattr(lambda: 0, '__glo' + 'bals__')
except Exception as error: refused_name = error
"""


def name_them_as_released():
    import sys

    for name in ("refused_import", "refused_name"):
        kind = type(vars(sys.modules["__main__"])[name])
        released = kind.__module__.replace(".restricted.", ".")
        assert released != kind.__module__
        sys.modules[released] = sys.modules[kind.__module__]
        kind.__module__ = released


def test_a_caught_refusal_that_a_release_saved_comes_back():
    with Sandbox(need("restricted")) as box:
        assert box.python(CATCH).ok
        box.call_in_session(name_them_as_released)
        with box.fork() as twin:
            assert not twin.missing
            names = twin.python("type(refused_import).__name__, type(refused_name).__name__")
            assert names.value == "('ImportNotAllowed', 'NotAllowed')"
