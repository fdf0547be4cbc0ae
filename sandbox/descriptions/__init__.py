"""Puts a sandbox's files and pictures into words and sizes for a client. The agent and MCP share it."""
