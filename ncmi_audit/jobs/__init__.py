"""The commands' work: each makes its subjects, and all then go down the same road to a report."""
