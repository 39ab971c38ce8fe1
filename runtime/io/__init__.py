"""File input and output: frame, mask and annotation readers, and result writers."""
