"""Recordings: their file format, comparing two of them, and pins."""
