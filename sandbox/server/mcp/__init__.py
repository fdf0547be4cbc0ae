"""The MCP tools, served on standard streams or over HTTP."""
