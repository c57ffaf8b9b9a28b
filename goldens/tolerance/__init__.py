"""Every tolerance: one formula, and one table of its constants. docs/methods/ gives the methods."""
