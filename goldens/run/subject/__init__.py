"""Builds a case's model and inputs, and gives them their weights and dtypes."""
