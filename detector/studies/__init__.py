"""Ablations, which train variants of a model alike, and comparisons of runs."""
