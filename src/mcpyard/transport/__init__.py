"""Moving bytes: stdio, Streamable HTTP, HTTP+SSE and in-memory, each in both directions."""
