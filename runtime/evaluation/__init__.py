"""Evaluation against ground-truth masks and boxes."""
