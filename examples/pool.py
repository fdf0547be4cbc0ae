"""Runs a batch, each snippet in a fresh sandbox of its own. One crashes, and the rest do not notice."""

from sandbox import Pool

snippets = [f"import math; math.factorial({n})" for n in range(8)] + ["import os; os._exit(1)"]

with Pool(size=4, preload=["math"]) as pool:
    for result in pool.map(snippets):
        print(result.status, result.value)
