"""Streamable HTTP and HTTP+SSE. Serving is bare ASGI; calling is aiohttp."""
