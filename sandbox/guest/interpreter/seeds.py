"""Notes which random generators nobody has seeded, so that `fork(count=)` can seed just those afresh."""

import sys
from _weakref import ReferenceType, ref
from collections.abc import Callable
from typing import Any

_UNSEEDED: dict[int, ReferenceType[Any]] = {}  # by id: the `random.Random`s that the system seeded
_DRAWN: dict[int, int] = {}  # by id: the entropy that numpy drew. A seed of the same value is another object
_NUMPYS_OWN: list[object] = []  # the seed sequence of numpy's global generator, while nobody has seeded that
_drawn_at_last_sweep = 0


def follow_random(random: Any) -> None:
    """Has `seed` and `setstate` note who chose a generator's state."""
    real_seed = random.Random.seed
    real_setstate = random.Random.setstate

    def seed(self: Any, a: object = None, version: int = 2) -> None:
        real_seed(self, a, version)
        note_random(self, is_unseeded=a is None)

    def setstate(self: Any, state: object) -> None:
        real_setstate(self, state)
        note_random(self, is_unseeded=False)

    for function, real in (seed, real_seed), (setstate, real_setstate):
        _name_as(function, real, "random", real.__qualname__)
        setattr(random.Random, real.__name__, function)
        setattr(random, real.__name__, getattr(random._inst, real.__name__))
    note_random(random._inst, is_unseeded=True)


def follow_numpy(random: Any) -> None:
    """Has `numpy.random` note the entropy that it draws, and who chose its global generator's state."""
    real_seed = random.seed
    real_set_state = random.set_state
    real_draw = random.bit_generator.randbits

    def seed(seed: object = None) -> None:
        real_seed(seed)
        note_numpys_own(is_unseeded=seed is None)

    def set_state(state: object) -> None:
        real_set_state(state)
        note_numpys_own(is_unseeded=False)

    for function, real in (seed, real_seed), (set_state, real_set_state):
        _name_as(function, real, "numpy.random", real.__name__)
        setattr(random, real.__name__, function)
    random.bit_generator.randbits = lambda bits: note_drawn(real_draw(bits))
    note_numpys_own(is_unseeded=_numpys_own_sequence() is not None)


def note_random(generator: object, is_unseeded: bool) -> None:
    key = id(generator)
    if is_unseeded:
        _UNSEEDED[key] = ref(generator, lambda _, forget=_UNSEEDED.pop: forget(key, None))  # type: ignore[misc]
    else:
        _UNSEEDED.pop(key, None)


def note_numpys_own(is_unseeded: bool) -> None:
    _NUMPYS_OWN[:] = [_numpys_own_sequence()] if is_unseeded else []


def note_drawn(entropy: int) -> int:
    global _drawn_at_last_sweep
    if len(_DRAWN) > 2 * _drawn_at_last_sweep + 1000:
        for key in list(_DRAWN):
            if sys.getrefcount(_DRAWN.get(key)) <= 2:  # only this table has it
                _DRAWN.pop(key, None)
        _drawn_at_last_sweep = len(_DRAWN)
    _DRAWN[id(entropy)] = entropy
    return entropy


def is_unseeded(generator: object) -> bool:
    """Says whether the system seeded a `random.Random`, and nobody has set its state since."""
    return id(generator) in _UNSEEDED


def is_numpys_own_unseeded() -> bool:
    return bool(_NUMPYS_OWN) and _NUMPYS_OWN[0] is _numpys_own_sequence()


def has_drawn_entropy(bit_generator: Any) -> bool:
    return id(getattr(bit_generator._seed_seq, "entropy", None)) in _DRAWN


def put_back(set_state: Callable[[Any], object], state: object) -> None:
    """Undoes the reseeding of `random` at a fork of our own, which is nobody's choice of a state."""
    before = dict(_UNSEEDED)
    set_state(state)
    _UNSEEDED.update(before)


def _numpys_own_sequence() -> object:
    return sys.modules["numpy.random"].mtrand._rand._bit_generator._seed_seq


def _name_as(function: Any, real: Any, module: str, name: str) -> None:
    """Lets `help` and pickle take the function for the one that it replaces."""
    function.__module__ = module
    function.__qualname__ = name
    function.__doc__ = real.__doc__
