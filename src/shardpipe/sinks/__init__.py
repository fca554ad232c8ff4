"""Sinks: one module a format."""
