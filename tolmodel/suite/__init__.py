"""The pytest plugin's audit of a whole test suite."""
