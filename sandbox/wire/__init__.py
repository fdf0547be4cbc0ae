"""What host and guest say to each other. It needs only the standard library, as it runs on both sides."""
