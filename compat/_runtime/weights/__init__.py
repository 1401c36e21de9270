"""Decide before each call whether the backend's code has the model's present weights."""
