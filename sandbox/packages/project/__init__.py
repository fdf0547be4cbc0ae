"""Reads what a project declares. Its files are only parsed here, and only names and versions are taken."""
