"""Build the graph that torch 2.3 would have given the backend, and the closure around its code."""
