"""Saving and loading a session. `state.py` is the way in."""
