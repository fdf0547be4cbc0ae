"""Runs programs against cases, and gives each a verdict."""
