"""Fetches, builds and caches the packages that are added to a sandbox, and reads what a project declares."""
