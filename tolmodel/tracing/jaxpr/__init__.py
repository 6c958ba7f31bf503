"""JAX functions, lowered from their jaxprs to the torch ops that the tracer follows."""
