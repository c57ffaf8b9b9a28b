"""Checks a parallelised model against the golden that one process recorded."""

from goldens.distributed.strategies import DDP, FSDP2, TensorParallel

__all__ = ["DDP", "FSDP2", "TensorParallel"]
