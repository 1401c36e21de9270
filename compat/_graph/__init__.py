"""From a layout to the backend's graph and the closure around its result."""
