"""Conversion on a Ray cluster. Rows stay on the workers; the driver handles references to them."""
