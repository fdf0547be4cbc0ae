"""Jails on the nodes of a Ray cluster."""
