"""Zarr groups, format v2 and v3, with zarr 2.18 or zarr 3 installed."""
