"""Drop the kernels that nothing needs, and let intermediates share memory."""

from goldens.export.program import Buffer, Kernel


def live_kernels(kernels: list[Kernel], outputs: list[Buffer]) -> list[Kernel]:
    needed = set(outputs)
    kept = []
    for kernel in reversed(kernels):
        if kernel.output in needed:
            kept.append(kernel)
            needed.update(kernel.reads)
    return kept[::-1]


def plan_scratch(kernels: list[Kernel]) -> list[Buffer]:
    """Name each intermediate after a scratch buffer that is free for its whole life, and return those buffers."""
    last_use = {buffer: step for step, kernel in enumerate(kernels) for buffer in (kernel.output, *kernel.reads)}
    busy_until: dict[Buffer, int] = {}
    for step, kernel in enumerate(kernels):
        output = kernel.output
        if output.name:
            continue
        # C's aliasing rules need one dtype for each buffer. WebGPU forbids a kernel to write where it reads.
        free = [slot for slot, end in busy_until.items() if end < step and slot.dtype == output.dtype]
        if free:
            slot = min(free, key=lambda slot: (slot.count < output.count, abs(slot.count - output.count)))
            slot.count = max(slot.count, output.count)
        else:
            slot = Buffer(output.dtype, output.count, f"scratch{len(busy_until)}")
        output.name = slot.name
        busy_until[slot] = last_use[output]
    return list(busy_until)
