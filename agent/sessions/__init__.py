"""Which sandbox serves which conversation, and the tools that run in it."""
