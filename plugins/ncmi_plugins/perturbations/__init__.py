"""Attacks and corruptions, for probes and stages alike."""
