"""The front for Sandcell's own client, `Sandbox(url=...)`."""
