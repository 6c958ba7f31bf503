"""Checks on the tensors of a running test."""
