"""The sleeping forks that undo a snippet, and what a fork does not copy."""
