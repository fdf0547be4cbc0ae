"""How each kind of object is pickled, and the functions that make it again."""
