"""Looks at the files from inside the sandbox. Sent there as source, so it imports nothing of the host."""
