"""One rewrite in each file. Each is frozen data with the method `apply(draft)`."""
