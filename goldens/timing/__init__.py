"""Speed as a ratio of two workloads that take turns, and the gate that judges it."""
