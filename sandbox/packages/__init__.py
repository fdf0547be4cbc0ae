"""Fetches and caches the packages that are added to a sandbox."""
