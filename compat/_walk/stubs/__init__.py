"""The walk's own versions of the functions that it does not walk into."""

from . import builtins, iteration, library
from .registry import stub_for

# Importing these three registers their stubs.
__all__ = ["builtins", "iteration", "library", "stub_for"]
