"""Keeps pytest from collecting this folder without a CUDA device, as `load_tests` does for unittest."""

import torch

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]
