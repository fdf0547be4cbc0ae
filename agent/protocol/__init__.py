"""Reads a model's requests for tools: native and text calls, their markups, and corrections."""
