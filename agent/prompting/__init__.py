"""Builds what a model is told: the system prompt, the briefing and the conversation so far."""
