"""The source of snippets and of the user's own modules, and whether it has changed."""
