"""From an image file to upright RGB pixels, cropped and resized on the way.

The header is read first. It gives the size, from which a `Plan` is made, and the plan says how
little of a JPEG file needs decoding. Pillow decodes all else, and the Rust core resizes.
"""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe import _native
from shardpipe.data.buffers import recycled_array
from shardpipe.errors import Reject
from shardpipe.extras import require
from shardpipe.lazy_torch import torch
from shardpipe.media.encoded import encoded_bytes
from shardpipe.media.image_geometry import TURNS, Framing, Plan, Shape, Turn
from shardpipe.media.image_jpeg import decode_jpeg, read_header

Pixels = NDArray[np.uint8]

# Pillow knows many more, some of which hand the file to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_ORIENTATION = 0x0112
_REDUCTIONS = (8, 4, 2)
_REDUCING_GAP = 2  # what a JPEG decoder shrinks stays so much larger than the output
_SUBPIXELS = 2**20
_DETAIL_CHARS = 200


@functools.cache
def libraries() -> tuple[Any, Any, list[str]]:
    """Pillow's `Image`, simplejpeg, and those of our formats that this Pillow has."""
    pillow = require("PIL.Image", extra="image", purpose="decode_image")
    simplejpeg = require("simplejpeg", extra="image", purpose="decode_image")
    pillow.init()
    return pillow, simplejpeg, [name for name in _FORMATS if name in pillow.OPEN]


def decode_image(
    value: Any, framing: Framing, max_pixels: int, draws: Sequence[float] = ()
) -> torch.Tensor:
    """A uint8 tensor (3, height, width) from a Pillow image, or from what `encoded` takes."""
    pillow, simplejpeg, _ = libraries()
    data = b"" if isinstance(value, pillow.Image) else encoded_bytes(value)
    if jpeg := read_header(data):
        _check_pixels("it has", jpeg.shape, max_pixels)
        image, shape = None, jpeg.shape
        turn = _turn_of(lambda: _open(data)) if jpeg.has_metadata else Turn()
    else:
        # Other formats may hold their orientation after the pixels, or apply it as they load.
        image = _loaded(data or value, max_pixels)
        turn, shape = _turn_of(lambda: image), (image.height, image.width)
    upright = turn.shape(shape)
    plan = framing.plan(upright, draws)
    _check_pixels("resized, it would have", plan.window.shape, max_pixels)
    plan, pixels, reduction = plan.before(turn, upright), None, 1
    if jpeg:
        reduction = _reduction_for(plan)
        pixels = decode_jpeg(simplejpeg, data, jpeg, reduction, plan.box.top + plan.box.height)
    if pixels is None:
        with _rejecting_bad_content():
            pixels, reduction = _rgb_pixels(image or _loaded(data, max_pixels)), 1
        if pixels.shape[:2] != shape:
            raise Reject("corrupt", "its header has two sizes")
    if not any(turn):
        return torch.from_numpy(_resized(pixels, plan, reduction, plan.flip))
    stored = _resized(pixels, plan, reduction, mirrored=False).transpose(1, 2, 0)
    return torch.from_numpy(turn.planes(stored, plan.flip).copy())


def _loaded(value: Any, max_pixels: int) -> Any:
    with _rejecting_bad_content():
        image = _open(value) if isinstance(value, bytes) else value
        _check_pixels("it has", (image.height, image.width), max_pixels)
        image.load()
    return image


def _open(data: bytes) -> Any:
    pillow, _, formats = libraries()
    # Not `Image.open`, whose own limit of pixels is one setting for the whole process.
    for name in formats:
        open_format, accepts = pillow.OPEN[name]
        if accepts(data[:16]) is True:
            return open_format(io.BytesIO(data))
    raise Reject("not_an_image", f"it starts with {data[:12]!r}, unlike {', '.join(formats)}")


def _check_pixels(what: str, shape: Shape, limit: int) -> None:
    if shape[0] * shape[1] > limit:
        detail = f"{what} {shape[1]:,} by {shape[0]:,} pixels, and max_pixels is {limit:,}"
        raise Reject("too_large", detail)


@contextlib.contextmanager
def _rejecting_bad_content() -> Iterator[None]:
    """Pillow raises nearly anything on bad bytes. They are in memory, so no disk is at fault."""
    try:
        yield
    except (Reject, MemoryError):
        raise
    except Exception as error:
        is_large = isinstance(error, libraries()[0].DecompressionBombError)
        detail = str(error)[:_DETAIL_CHARS] or type(error).__name__
        raise Reject("too_large" if is_large else "corrupt", detail) from error


def _turn_of(opened: Callable[[], Any]) -> Turn:
    try:
        return TURNS.get(opened().getexif().get(_ORIENTATION), Turn())
    except Exception:  # as in any viewer, damaged EXIF data does not cost the picture
        return Turn()


def _reduction_for(plan: Plan) -> int:
    shrinks = min(plan.box.height / plan.resized[0], plan.box.width / plan.resized[1])
    return next((each for each in _REDUCTIONS if shrinks >= each * _REDUCING_GAP), 1)


def _rgb_pixels(image: Any) -> Pixels:
    """As (height, width, 4), with a spare channel. What is transparent is laid over white."""
    pillow = libraries()[0]
    if image.mode == "F" or image.mode.startswith("I"):
        image = pillow.fromarray(_narrowed(np.asarray(image), image.info.get("transparency")))
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return np.array((image if image.mode == "RGB" else image.convert("RGB")).convert("RGBX"))


def _narrowed(grey: NDArray[Any], transparent: int | None) -> Pixels:
    """Deep grey as 8 bits. Pillow would clip it, which turns most such pictures white."""
    white = 1 if grey.dtype.kind == "f" else 2**16 - 1
    if not (grey.min() >= 0 and grey.max() <= white):
        raise Reject(
            "unknown_range",
            f"its values run from {grey.min()} to {grey.max()}, outside 0 to {white}. "
            "Scale such images in a map.",
        )
    narrow: Pixels = np.rint(grey * np.float32(255 / white)).astype(np.uint8)
    if transparent is not None:
        narrow[grey == transparent] = 255
    return narrow


def _resized(pixels: Pixels, plan: Plan, reduction: int, mirrored: bool) -> Pixels:
    """As (3, height, width). `pixels` are the image's, each side divided by `reduction`."""
    box, resized, window, _ = plan
    top, rows, *down = _span(box.slices[0], resized[0], window.slices[0], reduction)
    left, columns, *across = _span(box.slices[1], resized[1], window.slices[1], reduction)
    crop, region = (top, left, rows, columns), (down[0], across[0], down[1], across[1])
    planes = recycled_array((3, *window.shape), np.dtype(np.uint8))
    _native.resize_rgb(pixels.ravel(), pixels.shape[1], crop, region, mirrored, planes)
    return planes


def _span(box: slice, resized: int, window: slice, reduction: int) -> tuple[int, int, float, float]:
    """Along one axis, the start and length of the box, then of the window's place in the box.

    The window's edges lie between pixels. They are rounded down to a binary fraction, so that
    their difference is exact and the window cannot end past the box.
    """
    first, length = box.start // reduction, box.stop - box.start
    start, stop = (
        (box.start * resized + edge * length) * _SUBPIXELS // (resized * reduction) / _SUBPIXELS
        for edge in (window.start, window.stop)
    )
    return (
        first,
        -(-box.stop // reduction) - first,
        start - first,
        max(stop - start, 1 / _SUBPIXELS),
    )
