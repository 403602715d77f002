"""Finding tools by meaning."""
