"""What Python tells a kernel. A kernel reads the same fields back from an array of int64."""

import struct
from typing import Any, NamedTuple

BUNDLE = 4
"""Rows in a bundle of the tiled kernel."""

ROW_BUNDLE = 8
"""Rows in a bundle of the kernel for one row of input."""

MAX_DEPTH = 8
"""The most vectors in a tile."""

QUAD = 4
"""Channels that are transposed at once. Every target shuffles cheaply within 128 bits."""

RUN_WORDS = 4
"""The 32-bit words that describe a run of lanes."""

OFFSET_UNIT = 8
"""The tiled kernel's offsets count this many bytes, the largest scale of an x86 address."""


class Job(NamedTuple):
    """One layer on one shape of input. `tiling.py` defines the words. Strides count floats."""

    # The addresses of the schedule's arrays, and its sizes.
    starts: Any
    bundles: Any
    offsets: Any
    values: Any
    bias: Any
    channels: Any
    outputs: Any
    chunk: Any
    chunks: Any
    # Threads. Each worker has `scratch` floats to itself.
    workers: Any = 1
    scratch: Any = 0
    # The packed block.
    block: Any = 0
    planes: Any = 0
    pitch: Any = 0
    halo: Any = 0
    panel: Any = 0
    # The tiles, which share the vectors evenly.
    tiles: Any = 0
    vectors: Any = 0
    sites: Any = 0
    line_sites: Any = 0
    is_banded: Any = 0
    bands: Any = 0
    band_height: Any = 0
    # The convolution.
    kernel_width: Any = 0
    stride_y: Any = 0
    stride_x: Any = 0
    dilation_y: Any = 0
    dilation_x: Any = 0
    padding_y: Any = 0
    padding_x: Any = 0
    height: Any = 0
    width: Any = 0
    out_height: Any = 0
    out_width: Any = 0
    # The strides of the input and of the output.
    in_image: Any = 0
    in_channel: Any = 0
    in_y: Any = 0
    in_x: Any = 0
    out_image: Any = 0
    out_channel: Any = 0
    out_y: Any = 0
    out_x: Any = 0

    def pack(self) -> bytes:
        return struct.pack(f"{len(self)}q", *self)
