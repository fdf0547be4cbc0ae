"""Unpickles a saved session, or as much of it as can come back."""
