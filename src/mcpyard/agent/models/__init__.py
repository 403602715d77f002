"""Language models. A conversation is kept in MCP's sampling types, and translated for each API."""
