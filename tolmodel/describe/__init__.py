"""Frozen descriptions of what happens: inputs, orders, kernel, reference, hardware."""
