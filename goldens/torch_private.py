"""Every use of torch's private names, in one place, so that a new release has one file to break."""

import torch


def addmm_relu(bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`relu(bias + left @ right)`, which CUDA computes in the matmul's epilogue. It has no derivative."""
    return torch._addmm_activation(bias, left, right)


def cpu_half_matmul_dtypes() -> tuple[torch.dtype, ...]:
    """The half-precision dtypes that oneDNN multiplies with this CPU's own instructions."""
    if not torch.backends.mkldnn.is_available():
        return ()
    # oneDNN also accepts bf16 on AVX-512 without the bf16 extension, where it emulates it below fp32's speed.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    native = {
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated,
    }
    return tuple(dtype for dtype, supported in native.items() if supported)
