"""Trains the small network that refines propagated shapes on frames without a model prediction."""
