"""Gives each rank its part of the batch."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from goldens.base.errors import CaseError
from goldens.run.subject.builder import Subject
from goldens.run.trees import map_tensors, tensors_of

BatchDim = int | Mapping[str, int | None]

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def split_batch(subject: Subject, batch_dim: BatchDim, rank: int, ranks: int) -> tuple[Subject, float]:
    """The subject with this rank's inputs, and their share of the batch. Gradients still reach the whole inputs."""
    refuse_batch_statistics(subject)
    tensors = tensors_of(subject.inputs)
    name = subject.case.name
    named = batch_dim if isinstance(batch_dim, Mapping) else dict.fromkeys(tensors, batch_dim)
    if unknown := sorted(map(repr, named.keys() - tensors.keys())):
        raise CaseError(f"{name}: batch_dim names {unknown[0]}, but the inputs are {', '.join(map(repr, tensors))}.")
    dims = {key: dim for key in tensors if (dim := named.get(key, 0)) is not None and dim < tensors[key].dim()}
    size = next((tensors[key].shape[dim] for key, dim in dims.items()), 0)
    if size < ranks:
        raise CaseError(
            f"{name}: a batch of {size} cannot be split among {ranks} ranks. "
            "Make it larger, or say where it is with batch_dim=."
        )
    parts: dict[int, Tensor] = {}  # One tensor passed twice stays one tensor.

    def part(key: str, tensor: Tensor) -> Tensor:
        if key not in dims or tensor.shape[dims[key]] != size:
            return tensor
        return parts.setdefault(id(tensor), tensor.tensor_split(ranks, dims[key])[rank])

    return replace(subject, inputs=map_tensors(part, subject.inputs)), (size // ranks + (rank < size % ranks)) / size


def refuse_batch_statistics(subject: Subject) -> None:
    for name, module in subject.module.named_modules():
        uses = isinstance(module, _BATCH_NORMS) and (module.training or not module.track_running_stats)
        keeps = isinstance(module, _INSTANCE_NORMS) and module.training and module.track_running_stats
        if uses or keeps:
            raise CaseError(
                f"{subject.case.name}: {name or 'the model'} takes statistics of the batch, and a rank sees only "
                "a part of it. Use eval mode with running statistics, or SyncBatchNorm on CUDA."
            )
