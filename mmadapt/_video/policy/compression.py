"""Whether exact records are worth compressing: it costs time, but buys longer windows."""

from __future__ import annotations

from mmadapt._video.policy.windows import window_in_run
from mmadapt._video.storage.formats import Codec

# What one more decode costs for each of the video's pixels, in units of compressing and expanding
# one byte. The two are about equal, but a decode for a short window stops early and skips frames.
_DECODE_COST = 0.4
# Of a longer video, a decode reads only parts.
_MAX_FRAMES = 300


def compression_pays(
    plain_epochs: float, visits: int, plain_bytes: int, frames: int, pixels: int
) -> bool:
    """Whether the decodes saved outweigh the codec's own work.

    Args:
        plain_epochs: The budget, in epochs' worth of uncompressed records.
        visits: How many times the sample has yet to be read, this time included.
        plain_bytes: The size of one uncompressed record.
        frames: The video's length.
        pixels: The area of its frames.
    """
    plain = window_in_run(plain_epochs, visits)
    packed = window_in_run(plain_epochs * Codec.LOSSLESS.typical_ratio, visits)
    saved = _DECODE_COST * min(frames, _MAX_FRAMES) * pixels * (1 / plain - 1 / packed)
    return saved > plain_bytes * (1 - 1 / packed)
