"""Never trusted: this code shares a process with the snippet, which can change any of it."""
