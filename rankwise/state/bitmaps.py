"""The bitmaps in which a checkpoint records which examples are trained."""

import base64
import zlib
from typing import Any

import numpy as np

from rankwise.planning.arrays import Bools
from rankwise.state.position import PositionError


def encode_bits(bits: Bools) -> str:
    """The bits packed, compressed and written in base64."""
    packed = np.packbits(bits)
    return base64.b64encode(zlib.compress(packed.data, level=1)).decode()


def decode_bits(text: Any, count: int) -> Bools:
    """The inverse of `encode_bits`. It refuses any text that does not hold exactly `count` bits."""
    size = (count + 7) // 8
    inflater = zlib.decompressobj()
    try:
        # One byte more than is needed shows an overlong bitmap, without inflating all of it.
        packed = inflater.decompress(base64.b64decode(text), size + 1)
    except (TypeError, ValueError, zlib.error):
        packed = b""
    if len(packed) != size or not inflater.eof:
        raise PositionError(
            f"The saved position is damaged: its bitmap does not hold one bit for each of the {count} examples, so "
            "resuming would lose and repeat some. Resume from another checkpoint."
        )
    return np.unpackbits(np.frombuffer(packed, dtype=np.uint8), count=count).astype(bool)
