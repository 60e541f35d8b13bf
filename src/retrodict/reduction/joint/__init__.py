"""Models that are reduced in their parameters and in their state or data together."""
