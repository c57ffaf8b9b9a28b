"""Goldens on disk."""

from pathlib import Path

from goldens.base.errors import DamagedGolden, GoldenError, MissingGolden, Refused
from goldens.base.memory import one_collection
from goldens.base.whole_files import replacing
from goldens.base.wording import record_command
from goldens.judge.golden import Golden
from goldens.store import limits
from goldens.store.reader import decode
from goldens.store.seal import Broken
from goldens.store.writer import encode


def parse(data: bytes, label: object, case_name: str = "CASE") -> Golden:
    """Decode a golden. An error starts with `label`, and advises how to record the case again if that would help."""
    try:
        with one_collection():
            return decode(data)
    except Broken as error:
        command = record_command(case_name, "--force")
        raise DamagedGolden(f"{label} {error} Restore it from version control, or record it again: {command}") from None
    except DamagedGolden as error:
        raise DamagedGolden(f"{label} {error}") from None


def load(path: Path, case_name: str = "CASE") -> Golden:
    try:
        if path.stat().st_size > limits.MAX_FILE_BYTES:
            raise DamagedGolden(f"{path} is over {limits.MAX_FILE_BYTES:,} bytes, the limit for a golden.")
        if not path.is_file():
            raise GoldenError(f"{path} is not a file. Give the path of a golden, such as data/goldens/Net.h5.")
        data = path.read_bytes()
    except FileNotFoundError:
        raise MissingGolden(f"{path} does not exist.") from None
    except OSError as error:
        raise GoldenError(f"{path} cannot be read: {error.strerror}.") from error
    return parse(data, path, case_name)


def save(golden: Golden, path: Path) -> None:
    """Either the old file or the new one is there at every moment."""
    advice = "Lower the case's budget, or choose fewer outputs."
    if len(golden.tensors) > limits.MAX_TENSORS:
        raise Refused(f"{golden.name}: a golden holds at most {limits.MAX_TENSORS:,} tensors. {advice}")
    data = encode(golden)
    if len(data) > limits.MAX_FILE_BYTES:
        raise Refused(f"{golden.name}: a golden holds at most {limits.MAX_FILE_BYTES:,} bytes. {advice}")
    parse(data, f"The new golden of {golden.name}")
    with replacing(path, "Any old golden is unchanged.") as file:
        file.write(data)
