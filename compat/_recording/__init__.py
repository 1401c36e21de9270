"""Recordings and reports of what backends receive. Only `watching` imports torch."""
