"""The stand-in's kernels that differ from the CPU's as torch's CUDA kernels do. docs/devices.md has the sources."""

import math
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
asserts = []
"""Once this is not empty, the device is dead."""
_arrivals = np.random.default_rng(0)


def synchronize(device=None):
    if asserts:
        raise RuntimeError(f"CUDA error: device-side assert triggered: {asserts[0]}")


def _host(tensor):
    return torch.ops.pretend_cuda.host_view(tensor) if tensor.is_cuda else tensor


def _on_host(function):
    """Make a kernel of a function of CPU tensors. What it writes to them lands on the device."""

    def kernel(*args, **kwargs):
        if any(torch.is_tensor(each) and each.is_cpu and each.dim() and each.numel() for each in args):
            raise RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu!")
        given, named = tree_map_only(torch.Tensor, _host, (args, kwargs))
        result = function(*given, **named)
        if result is given[0]:
            return args[0]
        return tree_map_only(torch.Tensor, torch.ops.pretend_cuda.kernel_result, result)

    return kernel


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Chooses a back end. No fused one takes fp64."""
    mask = attn_mask
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(q.dtype)
    plain = not q.is_nested and q.dim() == 4 and q.shape[:2] == k.shape[:2] and q.shape[-1] == v.shape[-1]
    plain = plain and not dropout_p and not (mask is not None and mask.requires_grad) and k.shape == v.shape
    if plain and q.dtype is not torch.float64 and torch.backends.cuda.mem_efficient_sdp_enabled():
        bias = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
        return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, 0.0, is_causal, scale=scale)[0]
    if not torch.backends.cuda.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout_p, is_causal, **options)[0]


def _bias(bias, query):
    """The kernel works in powers of 2, so fp32's or bf16's lowest value overflows. A row of those gives zeros."""
    if bias is None:
        return None
    if bias.dtype is not query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    return bias.masked_fill((bias.float() * math.log2(math.e)).isneginf(), -math.inf)


def _efficient(q, k, v, bias, with_sums, dropout_p=0.0, is_causal=False, *, scale=None):
    tensors = (each.contiguous() for each in (q, k, v))
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    seed = torch.zeros((), dtype=torch.int64, device="cpu")
    return *flash(*tensors, 0.0, is_causal, attn_mask=_bias(bias, q), scale=scale), seed, seed


def _efficient_backward(grad, q, k, v, bias, out, sums, seed, offset, dropout_p, wanted, is_causal=False, scale=None):
    tensors = (each.contiguous() for each in (grad, q, k, v, out))
    flash = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return *flash(*tensors, sums, 0.0, is_causal, attn_mask=_bias(bias, q), scale=scale), None


def _adam(operator, weights, *args, beta1, beta2, **options):
    if weights[0].dtype is not torch.float64:
        beta1, beta2 = float(np.float32(beta1)), float(np.float32(beta2))
    operator(weights, *args, beta1=beta1, beta2=beta2, **options)


def _add_atomically(target, places, terms):
    """Add terms to the flat places of a tensor: in any order, and rounded to its dtype after each."""
    places, terms = places.reshape(-1), terms.reshape(-1).to(target.dtype)
    if not torch.are_deterministic_algorithms_enabled():
        order = torch.from_numpy(_arrivals.permutation(len(places)))
        places, terms = places[order], terms[order]
    return target.copy_(target.reshape(-1).clone().index_add_(0, places, terms).view(target.shape))


def _flat_places(tensor):
    return torch.arange(tensor.numel(), device="cpu").view(tensor.shape)


def _scatter_add_(target, dim, index, source):
    if not index.numel() or source.dtype != target.dtype:
        return target.scatter_add_(dim, index, source)
    terms = source[tuple(map(slice, index.shape))]
    return _add_atomically(target, _flat_places(target).gather(dim, index), terms)


def _index_add_(target, dim, index, source, *, alpha=1):
    if not target.is_floating_point() or source.dtype != target.dtype:
        return target.index_add_(dim, index, source, alpha=alpha)
    return _add_atomically(target, _flat_places(target).index_select(dim, index), source * alpha)


def _out_of_place(function):
    return lambda target, *args, **kwargs: function(target.clone(), *args, **kwargs)


def _neighbours(small, large, align_corners, scale):
    """For each of `large` positions, the two of the `small` ones that it is made from, and their weights."""
    at = torch.arange(large, dtype=torch.float32, device="cpu")
    if align_corners:
        at = at * (small - 1) / max(large - 1, 1)
    else:
        at = ((at + 0.5) / (scale or large / small) - 0.5).clamp(min=0)
    low = at.long().clamp(max=small - 1)
    return torch.stack([low, (low + 1).clamp(max=small - 1)]), torch.stack([1 - (at - low), at - low])


def _bilinear_backward(grad, output_size, input_size, align_corners, scale_h=None, scale_w=None):
    if grad.element_size() > 2:
        return aten.upsample_bilinear2d_backward(grad, output_size, input_size, align_corners, scale_h, scale_w)
    rows, down = _neighbours(input_size[2], output_size[0], align_corners, scale_h)
    columns, across = _neighbours(input_size[3], output_size[1], align_corners, scale_w)
    total = grad.new_zeros(input_size)
    places = _flat_places(total)[:, :, rows[:, :, None, None], columns]
    return _add_atomically(total, places, grad.float()[:, :, None, :, None] * down[:, :, None, None] * across)


def _cumsum(terms, dim, *, dtype=None):
    sums = terms.to(dtype or terms.dtype, copy=True)
    if not sums.is_floating_point() or sums.element_size() > 2 or not sums.dim():
        return terms.cumsum(dim, dtype=dtype)
    for before, row in pairwise(sums.unbind(dim)):
        row += before
    return sums


def _in_fp32(operator):
    """These sum in fp32 on a GPU, and in half precision on the CPU."""

    def kernel(grad, *args):
        if grad.element_size() > 2:
            return operator(grad, *args)
        wide = tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype is grad.dtype else t, (grad, *args))
        return tree_map_only(torch.Tensor, lambda t: t.to(grad.dtype), operator(*wide))

    return kernel


def _softmax(operator):
    return lambda x, dim, half_to_float: operator(x.float() if half_to_float else x, dim, False)


def _softmax_backward(operator):
    return lambda grad, output, dim, dtype: operator(grad, output, dim, output.dtype).to(dtype)


def _cell(formula):
    """A fused cell computes in fp32. The products around it stay in the weights' dtype, at every step."""

    def kernel(*tensors):
        wide = torch.promote_types(tensors[0].dtype, torch.float32)
        results = formula(*(0 if each is None else each.to(wide) for each in tensors))
        return tuple(result.to(tensors[0].dtype) for result in results)

    return kernel


def _lstm(from_input, from_hidden, cell, input_bias=0, hidden_bias=0):
    gates = from_input + from_hidden + input_bias + hidden_bias
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru(from_input, from_hidden, hidden, input_bias=0, hidden_bias=0):
    a, b = (from_input + input_bias).chunk(3, 1), (from_hidden + hidden_bias).chunk(3, 1)
    new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
    return new + (a[1] + b[1]).sigmoid() * (hidden - new), from_input


def _encoder_layer(x, width, heads, *rest):
    projections, (use_gelu, norm_first, eps), norms, (up, up_bias, down, down_bias) = (
        rest[slice(*span)] for span in ((0, 4), (4, 7), (7, 11), (11, 15))
    )
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x):
        return aten._native_multi_head_attention(x, x, x, width, heads, *projections, mask, False, True, mask_type)[0]

    def feed(x):
        activation = partial(functional.gelu, approximate="tanh") if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, up, up_bias)), down, down_bias)

    for part, norm in ((attend, norms[:2]), (feed, norms[2:])):
        normed = partial(functional.layer_norm, normalized_shape=[width], weight=norm[0], bias=norm[1], eps=eps)
        x = x + part(normed(x)) if norm_first else normed(x + part(x))
    return x


def _binary_cross_entropy(chance, target, *rest):
    if not all(((each >= 0) & (each <= 1)).all() for each in (chance, target)):
        asserts.append("input_val >= zero && input_val <= one")
        synchronize()
    return aten.binary_cross_entropy(chance, target, *rest)


def register(library):
    kernels = {
        "_scaled_dot_product_efficient_attention": _efficient,
        "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
        "_fused_adam_": partial(_adam, torch._fused_adam_),
        "_fused_adamw_": partial(_adam, torch._fused_adamw_),
        "scatter_add_": _scatter_add_,
        "scatter_add": _out_of_place(_scatter_add_),
        "index_add_": _index_add_,
        "index_add": _out_of_place(_index_add_),
        "upsample_bilinear2d_backward": _bilinear_backward,
        "cumsum": _cumsum,
        "histc": lambda values, *args: aten.histc(values.double(), *args).to(values.dtype),  # It takes integers too.
        "native_layer_norm_backward": _in_fp32(aten.native_layer_norm_backward),
        "embedding_dense_backward": _in_fp32(aten.embedding_dense_backward),
        "_softmax": _softmax(aten._softmax),
        "_softmax_backward_data": _softmax_backward(aten._softmax_backward_data),
        "_log_softmax": _softmax(aten._log_softmax),
        "_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data),
        "_transformer_encoder_layer_fwd": _encoder_layer,
        "binary_cross_entropy": _binary_cross_entropy,
    }
    for name, function in kernels.items():
        library.impl(name, _on_host(function), "CUDA")
    # Autograd records what these three call.
    library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
    library.impl("_thnn_fused_lstm_cell", _cell(_lstm), "AutogradCUDA")
    library.impl("_thnn_fused_gru_cell", _cell(_gru), "AutogradCUDA")
