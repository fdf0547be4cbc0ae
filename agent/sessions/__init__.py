"""Gives each conversation a sandbox, and has the tools that run in it."""
