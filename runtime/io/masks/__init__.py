"""Readers of visible masks, and inference of the mask kind."""
