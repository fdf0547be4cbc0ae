"""The host's side of a sandbox: the channel, one call's life, files in and out, and the audit log."""
