"""Sketches, tolerances, comparison and diagnosis: numbers in, plain data out."""
