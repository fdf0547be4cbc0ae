"""Several tries at one question, and the vote among their answers. Start at `middleware.py`."""
