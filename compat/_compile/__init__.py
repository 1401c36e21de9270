"""Dynamo's first call of a wrapped backend for a graph."""
