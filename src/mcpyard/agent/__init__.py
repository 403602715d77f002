"""Models that use the hub's tools and hand work to each other."""
