"""The one scorer: run a subject over a split and describe what came out."""
