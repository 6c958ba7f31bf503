"""Real kernels on real devices. The only layer that imports torch."""
