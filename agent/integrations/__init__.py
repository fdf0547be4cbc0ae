"""Sandcell in other stacks: langchain-experimental's tools and pandas agent, and agent frameworks."""
