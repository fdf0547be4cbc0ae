"""The language guards of the restricted backend."""
