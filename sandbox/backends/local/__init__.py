"""The two backends that run the host's own Python: bubblewrap and restricted."""
