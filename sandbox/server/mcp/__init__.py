"""The MCP tools, served on standard streams or over HTTP."""

from ...extras import require

require("mcp", extra="mcp")
