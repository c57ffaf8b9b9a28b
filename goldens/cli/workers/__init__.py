"""The processes in which the commands run users' code."""
