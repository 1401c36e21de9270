"""Access paths, and reading objects without running them."""
