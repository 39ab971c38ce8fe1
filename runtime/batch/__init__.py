"""Runs an `Engine` on files: one clip, or every sequence of a dataset."""
