"""Reports what went wrong on a device against the model that caused it.

A GPU runs kernels after the call that launched them has returned, so a kernel's error is raised by some later call,
which may be one of ours.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from goldens.base.devices import synchronize
from goldens.base.errors import GoldenError, ModelError
from goldens.run.user_code import OutOfMemory, describe_exception, refuse_out_of_memory
from goldens.spec.case import Case
from goldens.spec.lanes import Lane

_FIND_THE_KERNEL = "CUDA reports errors late: run again with CUDA_LAUNCH_BLOCKING=1 to see the line."


class BrokenDevice(GoldenError):
    """A kernel crashed, after which this process cannot use the GPU.

    It is not a ModelError, since every later lane would raise it too, and be stored as one that cannot run.
    """


@contextmanager
def device_errors(case: Case, lane: Lane) -> Iterator[None]:
    """Surround one whole run, from building the model to reading its results."""
    if earlier := _crash(lane):
        raise BrokenDevice(
            f"{case.name}: it could not run, since earlier code in this process crashed {lane.device} with "
            f"{describe_exception(earlier)}. Fix the first test that failed, or run this one in a new process."
        ) from earlier
    try:
        yield
        synchronize(lane.device)
    except (BrokenDevice, OutOfMemory):
        raise
    except Exception as error:
        if not isinstance(error, GoldenError):
            refuse_out_of_memory(case, f"the run in {lane}", error)
        if crash := _crash(lane):
            # The first error is the nearer to the kernel, and its line may be the user's.
            first = error.__cause__ or error
            raise BrokenDevice(
                f"{case.name}: a kernel of the model crashed in {lane}: "
                f"{describe_exception(first if _is_from_cuda(first) else crash)}. {_FIND_THE_KERNEL}"
            ) from first
        if _is_from_cuda(error):
            raise ModelError(
                f"{case.name}: a kernel of the model failed in {lane}: {describe_exception(error)}. {_FIND_THE_KERNEL}"
            ) from error
        raise


def _is_from_cuda(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and str(error).startswith(("CUDA error", "HIP error"))


def _crash(lane: Lane) -> RuntimeError | None:
    """The error that has made the lane's GPU unusable, if there is one. Such an error is raised by every later call."""
    try:
        synchronize(lane.device)
    except RuntimeError as error:
        return error
    return None
