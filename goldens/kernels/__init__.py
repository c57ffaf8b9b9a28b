"""`assert_matches`: holds a kernel to its plain form, with no golden file."""
