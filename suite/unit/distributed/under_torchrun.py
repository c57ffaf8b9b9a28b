"""Run by torchrun. Each rank writes what it found into the folder that is given."""

import sys
from pathlib import Path

import torch.distributed as dist

from goldens.distributed import launch
from suite.unit.distributed import subjects
from suite.unit.distributed.support import checked

if __name__ == "__main__":
    launch.check = None  # No further ranks may be started.
    results = [checked(subjects.Net, via) for via in ("ddp", "by_hand", "one_copy")]
    Path(sys.argv[1], f"{dist.get_rank()}.txt").write_text("\n".join(map(str, results)))
    checked(subjects.Net, "raises")
