"""Formats whose codes share a scale."""
