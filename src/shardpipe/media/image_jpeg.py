"""The fast path for ordinary JPEG files, through simplejpeg (libjpeg-turbo)."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.data.buffers import recycled_array
from shardpipe.errors import Reject
from shardpipe.media.image_geometry import Shape

_BASELINE, _PROGRESSIVE, _START_OF_SCAN, _METADATA = 0xC0, 0xC2, 0xDA, 0xE1
_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">xBxxBHHB")
_CUT_SHORT = "premature end"
_UNUSED_DATA = "extraneous bytes before marker 0xd9"
_CONTEXT_ROWS = 2  # a row's colour is interpolated from the stored row below it


class Header(NamedTuple):
    shape: Shape
    height_at: int | None
    """Where the file holds its height, unless it is progressive."""
    has_metadata: bool
    """EXIF or XMP, which may give an orientation."""


def read_header(data: bytes) -> Header | None:
    """None unless it is a well-formed JPEG file of 8-bit grey or colour. Pillow's costs more."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, frame, has_metadata = 2, 0, False
    while at + _FRAME.size < len(data):
        lead, marker, length = _SEGMENT.unpack_from(data, at)
        if lead != 0xFF or marker == 0xFF:
            return None
        if marker == _START_OF_SCAN and frame:
            marker, bits, height, width, channels = _FRAME.unpack_from(data, frame)
            if bits != 8 or channels not in (1, 3) or not height * width:
                return None
            return Header((height, width), frame + 5 if marker == _BASELINE else None, has_metadata)
        frame = at if marker in (_BASELINE, _PROGRESSIVE) else frame
        has_metadata |= marker == _METADATA
        at += 2 + length
    return None


def decode_jpeg(
    simplejpeg: Any, data: bytes, header: Header, reduction: int, rows: int
) -> NDArray[np.uint8] | None:
    """The top `rows` or more, as (height, width, RGBX), with each side divided by `reduction`.

    None for a file that is unusual, which a more lenient decoder may still read.
    """
    height, width = header.shape
    wanted = rows + _CONTEXT_ROWS * reduction
    if wanted < height and (at := header.height_at):
        # Most of the time goes into entropy decoding, which cannot skip but can stop. With a
        # smaller height in the header, the decoder passes over the rest to the file's end marker.
        height, view = wanted, memoryview(data)
        data = b"".join((view[:at], height.to_bytes(2, "big"), view[at + 2 :]))
    reduced = -(-height // reduction), -(-width // reduction)
    # With room for all rows, its memory fits the next picture wherever that is cut.
    room = recycled_array((-(-header.shape[0] // reduction), reduced[1], 4), np.dtype(np.uint8))
    pixels = room[: reduced[0]]
    least = {"min_height": reduced[0], "min_width": reduced[1]} if reduction > 1 else {}
    try:
        if simplejpeg.decode_jpeg_header(data, **least)[:2] != reduced:
            return None
        simplejpeg.decode_jpeg(data, "RGBX", buffer=pixels, **least)
    except ValueError as error:
        if _CUT_SHORT in str(error).lower():
            raise Reject("corrupt", "the JPEG data ends before the picture does") from None
        # In a baseline file, that warning comes once all rows are decoded.
        if _UNUSED_DATA not in str(error) or not header.height_at:
            return None
    return pixels
