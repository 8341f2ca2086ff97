"""From scores to conclusions: probes, correlations, comparisons, findings, gates and verdicts."""
