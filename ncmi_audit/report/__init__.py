"""The HTML page, drawn from the record alone."""
