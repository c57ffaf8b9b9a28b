"""Find Node, its `webgpu` package and a device, and run scripts with them."""

import functools
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from goldens.base.errors import Unavailable

RUNNER = Path(__file__).with_name("run_webgpu.mjs")
_SOFTWARE_DRIVERS = ("/usr/lib/chromium/vk_swiftshader_icd.json", "/opt/google/chrome/vk_swiftshader_icd.json")
_INSTALL = "npm install --global webgpu"


@dataclass(frozen=True)
class Node:
    executable: str
    # The entry point of the npm package.
    package: Path
    # A Vulkan driver to use in place of the system's.
    driver: str | None = None

    def run(self, script: Path, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        """Run a script, whose first argument is the URL from which it imports the package."""
        environment = os.environ | ({"VK_ICD_FILENAMES": self.driver} if self.driver else {})
        command = [self.executable, script, self.package.as_uri(), *arguments]
        return subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", errors="replace")


def find_node() -> Node:
    executable = shutil.which("node")
    if executable is None:
        raise Unavailable(f"Node.js is not on PATH. Install it, then run: {_INSTALL}")
    return _with_device(executable, _package(Path.cwd(), shutil.which("npm")))


@functools.cache
def _package(start: Path, npm: str | None) -> Path:
    """The project's own copy, else the global one."""
    for folder in (start, *start.parents):
        if (entry := folder / "node_modules" / "webgpu" / "index.js").is_file():
            return entry
    if npm:
        root = subprocess.run([npm, "root", "--global", "--no-update-notifier"], capture_output=True, text=True)
        if (entry := Path(root.stdout.strip(), "webgpu", "index.js")).is_file():
            return entry.resolve()
    raise Unavailable(f"Node's webgpu package is not installed. Run: {_INSTALL}")


@functools.cache
def _with_device(executable: str, package: Path) -> Node:
    """The machine's own GPU if it has one, else the software driver that ships with Chromium."""
    for driver in (None, *filter(os.path.isfile, _SOFTWARE_DRIVERS)):
        node = Node(executable, package, driver)
        probe = node.run(RUNNER)
        if probe.returncode == 0:
            return node
    raise Unavailable(
        "WebGPU found no device. For a software one on Debian, run: apt-get install chromium-common libvulkan1\n"
        f"Elsewhere, set VK_ICD_FILENAMES to Chromium's vk_swiftshader_icd.json.\n{probe.stderr.strip()[-1000:]}"
    )
