"""Trusted: owns the channel, the deadline, the limits and the output. No snippet runs in its process."""
