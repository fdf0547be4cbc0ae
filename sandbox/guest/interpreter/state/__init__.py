"""Saving and loading a session. `keeper.py` is the way in."""
