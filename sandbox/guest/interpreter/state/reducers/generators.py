"""Saves random generators with a list of those that nobody seeded, and seeds those afresh in a twin."""

import sys
from typing import Any

from ... import seeds
from ..common.constructors import filled, imported, setter
from ..common.scope import EntryKey, Reduction, SaveScope, reduces
from .instances import blank, reducer_for

ENTRY = EntryKey("setting", "random", "the list of generators that nobody seeded")
_MAX_REPLAYED = 1 << 25  # words
_WORDS_AT_ONCE = 1 << 14
# Whether the global generators of `random` and of `numpy.random` are unseeded, and the others that are.
Unseeded = tuple[bool, bool, list[Any]]


@reduces("random", "Random")
def _generator(value: Any, scope: SaveScope) -> Reduction:
    if type(value).__name__ == "SystemRandom":
        return type(value), ()
    if seeds.is_unseeded(value):
        scope.note_unseeded(value)
    return filled(
        blank, (type(value), sys.modules["random"].Random), fill_generator, (value.getstate(), vars(value))
    )


@setter
def fill_generator(made: Any, state: tuple[object, dict[str, Any]]) -> None:
    vars(made).update(state[1])
    made.setstate(state[0])


@reduces("numpy.random", "BitGenerator", "RandomState")
def _numpy_generator(value: Any, scope: SaveScope) -> Reduction:
    if seeds.has_drawn_entropy(_bits_of(value)):
        scope.note_unseeded(value)
    return reducer_for(value, scope)(value, scope)


def read(random: Any, scope: SaveScope) -> Unseeded:
    """Returns which generators nobody seeded.

    The list grows as the variables are pickled, so this entry comes last.
    """
    return seeds.is_unseeded(random._inst), seeds.is_numpys_own_unseeded(), scope.unseeded


def write(random: Any, unseeded: Unseeded) -> None:
    pythons, numpys, others = unseeded
    seeds.note_random(random._inst, pythons)
    if "numpy.random" in sys.modules:
        seeds.note_numpys_own(numpys)
    for each in others:
        if isinstance(each, random.Random):
            seeds.note_random(each, is_unseeded=True)
        else:
            seeds.note_drawn(_bits_of(each)._seed_seq.entropy)


def reseed(unseeded: Unseeded) -> None:
    pythons, numpys, others = unseeded
    random = imported("random")
    if pythons:
        random.seed()
    if numpys:
        imported("numpy.random").seed()
    of_numpy = [each for each in others if not isinstance(each, random.Random)]
    for each in others:
        if isinstance(each, random.Random):
            random.Random.seed(each)
    reseeded = {id(each) for each in of_numpy if _bits_of(each) is each and _reseed_bits(each)}
    for each in of_numpy:
        if (bits := _bits_of(each)) is not each and id(bits) in reseeded:
            each.set_state(bits.state)  # which drops the normal deviate that it had kept


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "_bit_generator", generator)


def _reseed_bits(bits: Any) -> bool:
    """Reseeds a bit generator, unless somebody has set its state, as `jumped` does. Says whether it did."""
    kind = next(each for each in type(bits).__mro__ if each.__module__.startswith("numpy.random"))
    if kind.__name__ == "BitGenerator" or not _follows_from_its_entropy(bits, kind):
        return False
    kind.__init__(bits)  # type: ignore[misc]
    return True


def _follows_from_its_entropy(bits: Any, kind: Any) -> bool:
    first = kind(bits._seed_seq)
    if constant := {"PCG64": "inc", "PCG64DXSM": "inc", "Philox": "key"}.get(kind.__name__):
        return str(first.state["state"][constant]) == str(bits.state["state"][constant])
    # The others keep nothing of their seed, so their next words are looked for in its stream.
    now = kind(0)
    now.state = bits.state
    wanted = now.random_raw(4)
    concatenate = sys.modules["numpy"].concatenate
    words = first.random_raw(len(wanted))
    for _ in range(_MAX_REPLAYED // _WORDS_AT_ONCE):
        words = concatenate([words[-len(wanted) :], first.random_raw(_WORDS_AT_ONCE)])
        starts = (words[: -len(wanted)] == wanted[0]).nonzero()[0]
        if any((words[at : at + len(wanted)] == wanted).all() for at in starts):
            return True
    return False
