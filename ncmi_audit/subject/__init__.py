"""A model together with its preprocessing and class map, and how those are settled."""
