"""Runs a command on the stand-in device: `python -m suite.pretend_cuda COMMAND...`."""

import os
import sys
from pathlib import Path

from suite.pretend_cuda import environment, why_unavailable

if problem := why_unavailable() if sys.argv[1:] else __doc__:
    sys.exit(problem)
variables = environment()
# So that `python` and `goldens` are this environment's, even if it was not activated.
variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
os.execvpe(sys.argv[1], sys.argv[1:], variables)
