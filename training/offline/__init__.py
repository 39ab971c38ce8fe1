"""Training both light models on a GPU machine that has no network."""
