"""Stage plugins."""
