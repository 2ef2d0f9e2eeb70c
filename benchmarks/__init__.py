"""Measurements behind the figures in docs/: speed, how cost grows, and learning comparisons."""
