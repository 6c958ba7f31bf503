"""Checking ourselves on real and emulated kernels: `verify` and `probe`."""
