"""The walk's own versions of the functions that it does not walk into, as Dynamo has its own."""

from . import builtins, iteration, library
from .registry import polyfill_for

# Importing these three registers their polyfills.
__all__ = ["builtins", "iteration", "library", "polyfill_for"]
