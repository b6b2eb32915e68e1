"""Training to an exact share of zeros."""
