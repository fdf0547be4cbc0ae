"""Sends the programs that a snippet starts through the host's policy."""
