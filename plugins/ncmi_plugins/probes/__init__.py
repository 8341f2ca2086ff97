"""Probe plugins."""
