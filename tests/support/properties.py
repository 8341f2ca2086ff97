"""Property tests, seeded and quick. Apart from conftest, so that the other tests run where Hypothesis is missing."""

from hypothesis import settings

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
