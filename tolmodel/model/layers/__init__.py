"""Softmax, norms and attention: where each rounds, composed from the engine's sums."""
