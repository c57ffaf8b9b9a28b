"""Plants faults in a case, to learn what its golden can catch."""
