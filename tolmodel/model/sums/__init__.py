"""Accumulation in any order, on any unit."""
