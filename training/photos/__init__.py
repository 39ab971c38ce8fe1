"""Masks for photographs of unoccluded objects, labeled by a model or taken from a dataset."""
