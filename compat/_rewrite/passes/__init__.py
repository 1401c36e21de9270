"""One rewrite in each file: a function that plans it, and a frozen class that applies it."""
