"""Saving and loading a session. `persistence.py` is the way in."""
