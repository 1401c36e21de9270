"""What compat raises and what it warns with."""

__all__ = ["BackendError", "CompatError", "CompatWarning", "OptionError", "RecordingError"]


class CompatError(Exception):
    """The base of compat's errors. Raised itself where `strict=True` replaces a warning."""


class BackendError(CompatError, TypeError):
    """The backend, or what it returned, cannot be called."""


class OptionError(CompatError, ValueError):
    """An option has a value that compat does not know, or a name stands for no backend."""


class RecordingError(CompatError, ValueError):
    """A recording cannot be read or written."""


class CompatWarning(UserWarning):
    """The backend gets something other than torch 2.3's graph, or a graph runs without it."""
