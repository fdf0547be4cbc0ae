"""Jupyter's kernel API: each kernel is a session of the server."""

from .api import routes

__all__ = ["routes"]
