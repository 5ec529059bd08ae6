"""Whether the kernels can run here. This is the one place that looks for Triton."""

import torch

_OLDEST = 3, 3  # older ones take no tuple of tensors


def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run replaykit's kernels on `device`, or None if it can."""
    if device.type not in ("cuda", "cpu"):
        return "its kernels need a CUDA device"
    try:
        from triton import JITFunction, __version__
        from triton.language import cumsum
    except ImportError:
        return "Triton is not installed; it comes with torch's CUDA builds for Linux"
    if tuple(map(int, __version__.split(".")[:2])) < _OLDEST:
        return f"its kernels need Triton 3.3, which comes with torch 2.7, not Triton {__version__}"
    is_interpreted = not isinstance(cumsum, JITFunction)
    if device.type == "cuda" and is_interpreted:
        return "TRITON_INTERPRET is set, and Triton's interpreter runs only on the CPU"
    if device.type == "cpu" and not is_interpreted:
        return "its kernels need a CUDA device, or TRITON_INTERPRET=1 for Triton's interpreter"
    return None
