"""Other clients' files: importing their servers, and installing the hub in them."""
