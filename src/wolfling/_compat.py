"""Every private torch name that wolfling uses."""

import os

import torch


def cpu_has_bfloat16() -> bool:
    """Whether torch multiplies bfloat16 matrices with instructions made for them.

    Without those, such products are many times slower than float32's.
    """
    limited = any(os.environ.get(f"{name}_MAX_CPU_ISA") for name in ("ONEDNN", "DNNL"))
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return has_instructions and torch.backends.mkldnn.enabled and not limited
