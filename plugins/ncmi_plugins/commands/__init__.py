"""The commands that make models, and the demo."""
