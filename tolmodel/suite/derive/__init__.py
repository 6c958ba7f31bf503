"""`--tolmodel-derive`: from the ops that made `expected` to a pair for the assertion."""
