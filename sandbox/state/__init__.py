"""Sessions that outlast their sandboxes: the store, and the one life cycle of a session in it."""
