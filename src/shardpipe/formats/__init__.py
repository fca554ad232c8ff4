"""Byte layouts and the manifest, each known in one place and shared by sink and reader."""
