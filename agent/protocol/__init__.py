"""How a model asks for a tool: native and text calls, their markups, and corrections."""
