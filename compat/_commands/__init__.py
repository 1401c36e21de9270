"""The commands of `python -m compat`."""
