"""Liger's Triton kernels with their plain forms, and two bugs to plant in each, for liger.py.

A bug replaces some text throughout the kernel's module. The texts are those of liger-kernel 0.8.7.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

ROWS, WIDTH, VOCABULARY, EPS = 10, 72, 150, 1e-5
Inputs = Callable[[torch.dtype], tuple[Any, ...]]


@dataclass(frozen=True)
class Fault:
    """A real bug. The kernel should fail as it is under stress, and pass once that is mended."""

    dtype: torch.dtype
    what: str
    mend: tuple[str, str]


@dataclass(frozen=True)
class Kernel:
    module: str
    """Its name under `liger_kernel.ops`."""
    function: str
    arguments: tuple[Any, ...]
    """What follows the inputs in a call of the function."""
    plain: Callable[..., Any]
    inputs: Inputs
    bugs: Mapping[str, tuple[str, str]]
    """By its name, the text that a bug replaces and the text that it puts there."""
    scratch: Sequence[int | str] = ()
    fault: Fault | None = None
    launcher: str | None = None
    """Another module that imports the Triton functions and launches them."""


def upcast(formula: Callable[..., Any]) -> Callable[..., Any]:
    """The formula in fp32, rounded once. That is the strictest reference."""

    @wraps(formula)
    def plain(*inputs: Tensor) -> Any:
        result = formula(*(x.float() if x.is_floating_point() else x for x in inputs))
        return tuple(y.to(inputs[0].dtype) for y in result) if isinstance(result, tuple) else result.to(inputs[0].dtype)

    return plain


def normal(*shapes: tuple[int, ...]) -> Inputs:
    return lambda dtype: tuple(torch.randn(shape).to(dtype).requires_grad_() for shape in shapes)


def labels(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    target = torch.randint(VOCABULARY, (ROWS,))
    target[3] = -100
    return (2 * torch.randn(ROWS, VOCABULARY)).to(dtype).requires_grad_(), target


def head_and_labels(dtype: torch.dtype) -> tuple[Tensor, ...]:
    x, weight = torch.randn(ROWS, WIDTH), torch.randn(VOCABULARY, WIDTH) / 4
    return x.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), labels(dtype)[1]


def distributions(first: Callable[..., Tensor], second: Callable[..., Tensor]) -> Inputs:
    def inputs(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        ours, theirs = (form(torch.randn(ROWS, VOCABULARY), -1).to(dtype) for form in (first, second))
        return ours.requires_grad_(), theirs

    return inputs


def rotary_inputs(dtype: torch.dtype, sections: int = 0) -> tuple[Tensor, ...]:
    """Queries and keys as attention has them, with heads and positions transposed."""
    q, k = (torch.randn(2, 5, heads, 24).to(dtype).transpose(1, 2).requires_grad_() for heads in (6, 3))
    angles = 10 * torch.rand((sections, 2, 5, 12) if sections else (1, 5, 12))
    angles = torch.cat([angles, angles], -1)
    return q, k, angles.cos().to(dtype), angles.sin().to(dtype)


def tokens(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.randn(20, WIDTH).to(dtype).requires_grad_(), torch.randint(20, (3, 11))


def normed(x: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def sparsemax(x: Tensor) -> Tensor:
    ordered = x.sort(-1, descending=True).values
    thresholds = (ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)
    return (x - thresholds.gather(-1, (ordered > thresholds).sum(-1, keepdim=True) - 1)).relu()


def jensen_shannon(log_q: Tensor, log_p: Tensor) -> Tensor:
    log_mean = ((log_p.exp() + log_q.exp()) / 2).log()
    return (log_p.exp() * (log_p - log_mean) + log_q.exp() * (log_q - log_mean)).sum() / 2 / len(log_q)


def rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    halves = ((x, *x.chunk(2, -1)) for x in (q, k))
    return tuple(x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None] for x, first, second in halves)


def rotated_by_sections(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    cos, sin = (torch.cat([part[i % 3] for i, part in enumerate(t.split([2, 4, 6] * 2, -1))], -1) for t in (cos, sin))
    return rotated(q, k, cos, sin)


def convolved_attention(scores: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    weights = functional.pad(scores.masked_fill(future, -torch.inf).softmax(-1), (1, 1, 2, 0))
    return functional.conv2d(weights, weight, bias).masked_fill(future, 0)


ACTIVATIONS, VECTOR = (2, ROWS // 2, WIDTH), (WIDTH,)
KERNELS = {
    "swiglu": Kernel(
        "swiglu",
        "LigerSiLUMulFunction",
        (),
        upcast(lambda a, b: functional.silu(a) * b),
        normal(ACTIVATIONS, ACTIVATIONS),
        {
            "last column masked": ("mask = col_offsets < n_cols", "mask = col_offsets < n_cols - 1"),
            "derivative lacks a term": ("silu_a * (1 - sig_a) + sig_a", "silu_a * (1 - sig_a)"),
        },
        scratch=[0, 1],
    ),
    "geglu": Kernel(
        "geglu",
        "LigerGELUMulFunction",
        (),
        upcast(lambda a, b: functional.gelu(a, approximate="tanh") * b),
        normal(ACTIVATIONS, ACTIVATIONS),
        {
            "digits swapped in a constant": ("0.7978845608028654", "0.7798845608028654"),
            "derivative lacks a factor": ("3 * 0.044715", "0.044715"),
        },
        scratch=[0, 1],
    ),
    "relu squared": Kernel(
        "relu_squared",
        "LigerReLUSquaredFunction",
        (),
        upcast(lambda x: x.relu().square()),
        normal(ACTIVATIONS),
        {
            "every row reads the first": ("X_ptr += row_idx * X_stride", "X_ptr += 0"),
            "gradient ignores the sign": ("dy_row * 2 * relu_x", "dy_row * 2 * x_row"),
        },
    ),
    "rms norm": Kernel(
        "rms_norm",
        "LigerRMSNormFunction",
        (EPS,),
        upcast(lambda x, weight: normed(x) * weight),
        normal(ACTIVATIONS, VECTOR),
        {
            "divides by n - 1": ("axis=0) / n_cols", "axis=0) / (n_cols - 1)"),
            "weight gradient keeps the last row only": ("dW_row += dY_row *", "dW_row = 0 * dW_row + dY_row *"),
        },
        scratch=["upstream"],
    ),
    "add and rms norm": Kernel(
        "fused_add_rms_norm",
        "LigerFusedAddRMSNormFunction",
        (EPS,),
        upcast(lambda x, residual, weight: (normed(x + residual) * weight, x + residual)),
        normal(ACTIVATIONS, ACTIVATIONS, VECTOR),
        {
            "residual's gradient dropped": ("dX_row += dS_out_row", "dX_row += 0 * dS_out_row"),
            "divides by the block's size": ("axis=0) / n_cols", "axis=0) / BLOCK_SIZE"),
        },
    ),
    "layer norm": Kernel(
        "layer_norm",
        "LigerLayerNormFunction",
        (EPS,),
        upcast(lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias, EPS)),
        normal(ACTIVATIONS, VECTOR, VECTOR),
        {
            "padding counts in the variance": ("tl.where(mask, X_centered, 0.0)", "X_centered"),
            "gradient ignores the mean": ("(x_hat * c1 + c2)", "(x_hat * c1)"),
        },
    ),
    "group norm": Kernel(
        "group_norm",
        "LigerGroupNormFunction",
        (48, 2, EPS),
        upcast(lambda x, weight, bias: functional.group_norm(x, 2, weight, bias, EPS)),
        normal((2, 48, 20), (48,), (48,)),
        {
            "variance keeps the mean": ("- (m * m)", ""),
            "store in place of an atomic sum": ("tl.atomic_add(DB_ptr", "tl.store(DB_ptr"),
        },
        fault=Fault(
            torch.float16,
            "the gradients of the weight and the bias are rounded to bf16",
            ("else tl.bfloat16", "else tl.float16"),
        ),
    ),
    "poly norm": Kernel(
        "poly_norm",
        "LigerPolyNormFunction",
        (EPS,),
        upcast(lambda x, w, bias: w[0] * normed(x**3) + w[1] * normed(x**2) + w[2] * normed(x) + bias),
        normal(ACTIVATIONS, (3,), ()),
        {
            "wrong statistic saved": ("tl.store(RSTD_ptr + 2, rstd_1)", "tl.store(RSTD_ptr + 2, rstd_2)"),
            "bias gradient not summed": ("dB_acc += tl.sum", "dB_acc = tl.sum"),
        },
        scratch=["upstream"],
    ),
    "softmax": Kernel(
        "softmax",
        "LigerSoftmaxFunction",
        (),
        upcast(lambda x: x.softmax(-1)),
        normal(ACTIVATIONS),
        {
            "padding loaded as zero": ('other=-float("inf")', "other=0.0"),
            "gradient lacks a term": ("dx = y * (dy - dot)", "dx = y * dy"),
        },
    ),
    "sparsemax": Kernel(
        "sparsemax",
        "LigerSparsemaxFunction",
        (-1,),
        upcast(sparsemax),
        normal(ACTIVATIONS),
        {
            "ranks start at two": ("(offs + 1)", "(offs + 2)"),
            "support includes zeros": ("o_val > 0.0", "o_val >= 0.0"),
        },
    ),
    "cross-entropy": Kernel(
        "cross_entropy",
        "LigerCrossEntropyFunction",
        (None, -100, 0.0, 0.1),
        upcast(lambda logits, target: functional.cross_entropy(logits, target, label_smoothing=0.1)),
        labels,
        {
            "gradient lacks the smoothing": ("X_block += -eps", "X_block += 0.0"),
            "smoothing divided by n - 1": ("label_smoothing / n_cols", "label_smoothing / (n_cols - 1)"),
        },
        scratch=[0],
        fault=Fault(
            torch.float32,
            "logits whose last stride is not 1 get themselves as their gradient",
            ("_input = _input.contiguous()", "_input = _input.contiguous().requires_grad_(_input.requires_grad)"),
        ),
    ),
    "linear and cross-entropy": Kernel(
        "fused_linear_cross_entropy",
        "LigerFusedLinearCrossEntropyFunction",
        (),
        lambda x, weight, target: functional.cross_entropy(functional.linear(x, weight).float(), target),
        head_and_labels,
        {
            "mean counts ignored tokens": ("target_mask = target != ignore_index", "target_mask = target == target"),
            "last row left out": ("* chunk_size, BT)", "* chunk_size, BT - 1)"),
        },
    ),
    "kl divergence": Kernel(
        "kl_div",
        "LigerKLDivLossFunction",
        (),
        lambda log_q, p: functional.kl_div(log_q.float(), p.float(), reduction="batchmean"),
        distributions(torch.log_softmax, torch.softmax),
        {
            "epsilon too large": ("tl.maximum(y_true, eps)", "tl.maximum(y_true, 1e-3)"),
            "last column masked": ("mask = offsets < n_cols", "mask = offsets < n_cols - 1"),
        },
    ),
    "jensen-shannon": Kernel(
        "jsd",
        "LigerJSDFunction",
        (),
        upcast(jensen_shannon),
        distributions(torch.log_softmax, torch.log_softmax),
        {
            "gradient uses the other distribution": ("dX = one_minus_beta_Q *", "dX = beta_P *"),
            "mean over one row more": ("1.0 / n_non_ignore", "1.0 / (n_non_ignore + 1)"),
        },
        launcher="backends._triton.jsd",
    ),
    "total variation": Kernel(
        "tvd",
        "LigerTVDLossFunction",
        (),
        lambda p, q: (p.float() - q.float()).abs().sum() / 2 / len(p),
        distributions(torch.softmax, torch.softmax),
        {
            "gradient's sign flipped": ("tl.where(p > q,", "tl.where(p < q,"),
            "every row reads the first target": ("q_ptr += pid * q_stride", "q_ptr += 0"),
        },
    ),
    "rope": Kernel(
        "rope",
        "LigerRopeFunction",
        (),
        upcast(rotated),
        rotary_inputs,
        {
            "last key head left out": ("[:, None] < n_kh)", "[:, None] < n_kh - 1)"),
            "position from the batch": ("cos_row_idx = pid % sl", "cos_row_idx = pid // sl"),
        },
        scratch=[0, 1, "upstream"],
    ),
    "multimodal rope": Kernel(
        "qwen2vl_mrope",
        "LigerQwen2VLMRopeFunction",
        ([2, 4, 6],),
        upcast(rotated_by_sections),
        lambda dtype: rotary_inputs(dtype, sections=3),
        {
            "section off by one": ("t_end = mrope_section_t", "t_end = mrope_section_t + 1"),
            "backward rotates forwards": ("BACKWARD_PASS=True", "BACKWARD_PASS=False"),
        },
        scratch=[0, 1, "upstream"],
    ),
    "embedding": Kernel(
        "experimental.embedding",
        "LigerEmbeddingFunction",
        (),
        lambda table, indices: functional.embedding(indices, table),
        tokens,
        {
            "store in place of an atomic sum": ("tl.atomic_add(", "tl.store("),
            "gradient not cleared": ("torch.zeros_like(", "torch.empty_like("),
        },
    ),
    "multi-token attention": Kernel(
        "multi_token_attention",
        "LigerMultiTokenAttentionFunction",
        (1, 1),
        convolved_attention,
        normal((2, 3, 18, 18), (3, 3, 3, 3), (3,)),
        {
            "mask off by one": ("col_idx[None, :] > row_idx[:, None]", "col_idx[None, :] > row_idx[:, None] + 1"),
            "gradient is not masked": ("tl.where(future, zero, grad_vals)", "grad_vals"),
        },
    ),
}
