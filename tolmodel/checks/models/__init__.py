"""Whole models: which module's own error is more than rounding."""
