"""The mathematics: pure functions and mergeable sums, with no I/O."""
