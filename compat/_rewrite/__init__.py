"""From a `Layout` to the backend's graph, and to the adapter around its code."""
