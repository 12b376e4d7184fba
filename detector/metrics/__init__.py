"""Scoring detections against a split, by the official protocols. NumPy only."""
