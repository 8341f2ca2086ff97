"""Compressor plugins."""
