"""The commands that run Python's tests."""

PYTHON_RUNNERS = (
    "python -m pytest",
    "python3 -m pytest",
    "pytest",
    "python -m unittest",
    "python3 -m unittest",
)
