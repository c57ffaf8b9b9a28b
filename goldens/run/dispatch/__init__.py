"""The dispatch modes, which see or change each operation of a run."""
