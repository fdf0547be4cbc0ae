"""The host's end of the sandbox's network: the list of hosts, each connection, and secrets.

Start with `gateway.py`. Nothing here is imported for a sandbox that has no `network=`.
"""
