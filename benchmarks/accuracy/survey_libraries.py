"""Record ordinary models from other libraries with default settings, and check them under harmless changes.

    python -m benchmarks.accuracy.survey_libraries [--samples N] [--only NAME] [module_db] [diffusers] [peft] [timm]

`module_db` is torch's own list of its modules with sample inputs, and needs `pip install expecttest hypothesis`. Each
other library needs its package. A sample that really gives NaN, only zeros or nothing at all is counted apart.
Exits 1 if any other is refused, or if a check raises an alarm.
"""

import argparse
import copy
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import goldens
from benchmarks.accuracy.diffusion_models import DIFFUSERS
from goldens.base.torch_private import tree_leaves, tree_map_only
from goldens.run.state.environment import overridden
from goldens.store.files import load

TIMM = (
    "test_resnet",
    "test_efficientnet",
    "test_efficientnet_gn",
    "test_byobnet",
    "test_convnext",
    "test_nfnet",
    "test_vit",
    "test_mambaout",
    "mobilenetv3_small_050",
    "mobilenetv4_conv_small_035",
    "ghostnetv3_050",
    "lcnet_050",
    "regnetx_002",
    "resnet10t",
    "tinynet_e",
    "mnasnet_small",
)


def module_db(samples: int) -> Iterator[goldens.Case]:
    from torch.testing._internal.common_modules import module_db as entries

    for entry in entries:
        for train in (False, True) if entry.train_and_eval_differ else (False,):
            torch.manual_seed(0)
            found = entry.module_inputs_func(
                entry, device="cpu", dtype=torch.float32, requires_grad=False, training=train
            )
            usable = [(index, sample) for index, sample in enumerate(found) if sample.forward_input]
            for index, sample in usable[:: -(-len(usable) // samples) if samples else 1]:
                name = f"{entry.name}{' train' * train} {index} {sample.desc}".strip()
                model = partial(
                    _built,
                    entry.module_cls,
                    sample.constructor_input,
                    len(sample.forward_input.args),
                    list(sample.forward_input.kwargs),
                )
                inputs = (*sample.forward_input.args, *sample.forward_input.kwargs.values())
                yield goldens.Case(name, model, partial(copy.deepcopy, inputs), train=train)


def _built(kind: type[nn.Module], arguments: Any, positional: int, keywords: list[str]) -> Callable[..., Any]:
    """The module, called with its last arguments as keywords. A case gives either kind of argument, and not both."""
    args, kwargs = copy.deepcopy((arguments.args, arguments.kwargs))
    module = kind(*args, **kwargs)
    return lambda *given: module(*given[:positional], **dict(zip(keywords, given[positional:], strict=True)))


def diffusers(samples: int) -> Iterator[goldens.Case]:
    import diffusers as library

    for name, (config, inputs) in DIFFUSERS.items():
        yield goldens.Case(name, partial(getattr(library, name), **config), inputs)


def peft(samples: int) -> Iterator[goldens.Case]:
    import peft as library

    from benchmarks.accuracy.survey_models import ARCHITECTURES

    base, targets = ARCHITECTURES["LlamaForCausalLM"], {"target_modules": ["q_proj", "v_proj"]}
    prompts = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}
    configs = {
        "LoRA": partial(library.LoraConfig, r=4, lora_dropout=0.1, **targets),
        "DoRA": partial(library.LoraConfig, r=4, use_dora=True, **targets),
        "LoHa": partial(library.LoHaConfig, r=4, **targets),
        "VeRA": partial(library.VeraConfig, r=4, **targets),
        "IA3": partial(library.IA3Config, feedforward_modules=[], **targets),
        "prefix tuning": partial(library.PrefixTuningConfig, **prompts),
        "prompt tuning": partial(library.PromptTuningConfig, **prompts),
    }

    def adapted(config: Callable[[], Any]) -> nn.Module:
        return library.get_peft_model(base.builder()(), config())

    for name, config in configs.items():
        yield goldens.Case(name, partial(adapted, config), base.inputs, train=True)


def timm(samples: int) -> Iterator[goldens.Case]:
    import timm as library

    for name in TIMM:
        sized = {"img_size": 64} if "vit" in name else {}
        model = partial(library.create_model, name, num_classes=10, **sized)
        yield goldens.Case(name, model, partial(torch.randn, 4, 3, 64, 64), train=True)


LIBRARIES = {library.__name__: library for library in (module_db, diffusers, peft, timm)}


def is_degenerate(case: goldens.Case) -> bool:
    """Whether a plain run gives a NaN, in an output or in an input's gradient, or gives no value but zero."""
    model, inputs = case.model(), tree_map_only(Tensor, _differentiable, case.inputs())
    if isinstance(inputs, dict):
        output = model(**inputs)
    else:
        output = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    if roots := [tensor.sum() for tensor in tensors if tensor.requires_grad]:
        torch.autograd.backward(roots)
    gradients = [leaf.grad for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.grad is not None]
    return any(tensor.isnan().any() for tensor in tensors + gradients) or not any(tensor.any() for tensor in tensors)


def _differentiable(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def in_channels_last(case: goldens.Case) -> goldens.Case | None:
    def convert(tensor: Tensor) -> Tensor:
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor

    def model() -> Any:
        built: Any = case.model()
        return built.to(memory_format=torch.channels_last) if hasattr(built, "to") else built

    has_images = any(isinstance(leaf, Tensor) and leaf.dim() == 4 for leaf in tree_leaves(case.inputs()))
    return (
        replace(case, model=model, inputs=lambda: tree_map_only(Tensor, convert, case.inputs())) if has_images else None
    )


def survey(case: goldens.Case, path: Path) -> Counter[str]:
    try:
        goldens.record(case, path)
    except goldens.GoldenError as error:
        if is_degenerate(case):
            return Counter(["degenerate"])
        print(f"refused: {error}", flush=True)
        return Counter(["refused"])
    counts = Counter(["recorded"])
    for change, changed in (("oneDNN off", case), ("channels last", in_channels_last(case))):
        for precision in load(path).precisions if changed else ():
            assert changed
            with overridden(torch.backends.mkldnn, "enabled", changed is not case):
                counts.update(checked(changed, path, precision.dtype, change))
    return counts


def checked(case: goldens.Case, path: Path, dtype: torch.dtype, change: str) -> list[str]:
    """Check one lane after a harmless change, and give what that counts as."""
    try:
        result: object = goldens.check(case, path, dtype=dtype)
    except goldens.GoldenError as error:
        if raises_in_plain_torch(case):
            return ["unsupported"]
        result = error
    else:
        if result:
            return ["checks"]
    print(f"false alarm ({change}): {result}", flush=True)
    return ["checks", "alarms"]


def raises_in_plain_torch(case: goldens.Case) -> bool:
    """As NLLLoss's backward pass does in channels last."""
    try:
        is_degenerate(case)
    except RuntimeError:
        return True
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("libraries", nargs="*", metavar="LIBRARY")
    parser.add_argument("--samples", type=int, default=0, metavar="N", help="try at most N samples of each module")
    parser.add_argument("--only", action="append", metavar="NAME", help="only the cases whose names hold this")
    options = parser.parse_args()
    if not set(options.libraries) <= set(LIBRARIES):
        parser.error(f"the libraries are {', '.join(LIBRARIES)}")
    warnings.simplefilter("ignore")
    met = True
    for library in options.libraries or LIBRARIES:
        counts = Counter[str]()
        for case in LIBRARIES[library](options.samples):
            if any(name in case.name for name in options.only or [""]):
                with tempfile.TemporaryDirectory() as folder:
                    counts += survey(case, Path(folder, "golden.h5"))
        print(
            f"{library}: {counts['recorded']} recorded, {counts['refused']} refused, "
            f"{counts['degenerate']} with NaN or only zeros; "
            f"{counts['alarms']} false alarms in {counts['checks']} checks, "
            f"and {counts['unsupported']} more that plain torch cannot run",
            flush=True,
        )
        met = met and bool(counts["checks"]) and not counts["refused"] and not counts["alarms"]
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
