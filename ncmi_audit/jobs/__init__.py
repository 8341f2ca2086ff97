"""One module per command, all ending on the same audit."""
