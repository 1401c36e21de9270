"""From an `Analysis` and the options to a `Plan`."""
