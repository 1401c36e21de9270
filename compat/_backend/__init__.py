"""Calling the user's backend, and what is known of it."""
