"""Replay a traced frame under torch 2.3's rules. `search.walk` is the way in."""
