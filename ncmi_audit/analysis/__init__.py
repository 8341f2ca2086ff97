"""What the scores mean: probes, correlations, comparisons, gates and findings."""
