"""`shuttle-ep check`: round trips, verified element by element."""
