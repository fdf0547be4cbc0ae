"""How each try differs from the first, which is asked exactly as if it were the only one."""

from typing import NamedTuple


class Approach(NamedTuple):
    temperature: float | None = None  # None leaves the model's own
    advice: str = ""  # follows the question in each request, and is never stored


# For the second try, the third and so on. After the last, the list starts again.
LATER = [
    Approach(temperature=0.7),
]


def approach_of(number: int) -> Approach:
    """Returns the approach of a try. The first has the number 1."""
    return Approach() if number == 1 else LATER[(number - 2) % len(LATER)]
