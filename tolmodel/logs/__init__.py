"""Verdicts on the failure messages in a test log."""
