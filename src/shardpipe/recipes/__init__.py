"""Ready conversions, each a short graph over the public API."""
