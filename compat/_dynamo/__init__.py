"""The only code that knows torch's private API or its version."""
