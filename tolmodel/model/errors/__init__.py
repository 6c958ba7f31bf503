"""An error's distribution: its cumulants, its tails, and two results compared."""
