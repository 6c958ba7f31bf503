"""Tolerances for any torch function: record its aten ops, then replay them with rounding noise."""
