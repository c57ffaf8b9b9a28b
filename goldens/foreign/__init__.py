"""Runs from outside torch: gives a port its weights and inputs, and finds the first tensor that it gets wrong."""
