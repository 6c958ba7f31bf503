"""The mathematics: rounding errors, accumulation, tails, and fitting the pair."""
