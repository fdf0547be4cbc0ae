"""The arguments and results of host functions as bytes. Start with `codec.py`."""
