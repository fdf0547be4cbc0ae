"""The messages, a file for each subject. Import them from `wire.messages`."""
