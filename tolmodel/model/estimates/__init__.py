"""A few lines of arithmetic for a reviewer, which share nothing with the solver."""
