"""Images to patches, pixels, features or codes."""
