"""`goldens record` for this repository, from any directory. It takes the same arguments."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    os.chdir(ROOT)
    sys.path.insert(0, str(ROOT))
    from goldens.__main__ import main

    sys.exit(main(["record", *sys.argv[1:]]))
