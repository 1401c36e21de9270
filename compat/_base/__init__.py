"""Access paths, problems and the boundaries at which compat falls back."""
