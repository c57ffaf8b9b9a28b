"""Says what each layer of a quantised model loses against the float model."""
