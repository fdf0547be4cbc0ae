"""Pickles the session in a fork, and sends it to the host."""
