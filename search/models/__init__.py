"""Models that predict the time of a schedule."""
