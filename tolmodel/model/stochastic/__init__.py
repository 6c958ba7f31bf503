"""One cast, and the mean of many stochastic ones."""
