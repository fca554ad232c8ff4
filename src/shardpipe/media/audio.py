"""From a sound file to samples: decoded, mixed down, and resampled by soxr.

libsndfile reads lossless files, in which it seeks to the sample. FFmpeg reads the others, since
libsndfile stops early in an MP3 that does not state its length and in a chain of Ogg streams.
The exception is a short Vorbis file, whose end FFmpeg misplaces.
"""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import math
import os
import re
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipe.errors import Reject
from shardpipe.extras import require
from shardpipe.media.clips import Clip, check_decoded_bytes
from shardpipe.media.containers import (
    AUDIO_FORMATS,
    open_container,
    open_file,
    pyav,
    rejecting_bad_content,
)
from shardpipe.media.truncation import refuse_cut_file

Samples: TypeAlias = NDArray[Any]
"""Shaped (channels, samples)."""

# Given an MP3, or content that it does not know, libsndfile opens other files for a resource fork.
_LOSSLESS = re.compile(
    rb"(RIFF|RIFX|RF64)....WAVE|riff\x2e\x91\xcf\x11|FORM....AIF[FC]|fLaC|\.snd|NIST",
    re.DOTALL,
)
_UNKNOWN_LENGTH = 2**62
_MOST_LOST_SECONDS = 0.2  # codecs trim less than this from the ends
_LONGEST_PACKET_SECONDS = 60  # where Ogg streams are chained, one claims hours
_PACKETS_PER_CHECK = 64
_AAC_FRAME = 2048
_COPIED_BYTES = 2**23
_HAS_MEMORY_FILES = hasattr(os, "memfd_create")
_HIGHEST_RATE = 10**6
_OGG_PAGE = struct.Struct("<4s2xq12xB")  # the mark, the samples so far, the number of segments


def require_decoders() -> None:
    for module in ("soundfile", "soxr", "av"):
        _library(module)


def _library(module: str) -> Any:
    return require(module, extra="audio", purpose="decode_audio")


class Sound(NamedTuple):
    samples: NDArray[np.float32]
    rate: int
    padding: int
    """How many of the samples are silence that was added at the end."""


@dataclass(frozen=True)
class AudioDecoder:
    clip: Clip
    sample_rate: int | None = None
    mono: bool = True
    seconds: float | None = None

    def decode(self, source: bytes | str, rng: np.random.Generator | None) -> Sound:
        with open_file(source) as file, rejecting_bad_content("audio"):
            refuse_cut_file(file)
            stored, rate = self._read_lossless(file, rng) or self._read_compressed(file, rng)
        samples, new_rate = _as_floats(stored, self.mono), self.sample_rate or rate
        if stored.dtype.kind == "f" and not np.isfinite(samples).all():
            raise Reject("corrupt", "it has samples that are NaN or infinite")
        if new_rate != rate and samples.size:
            samples = _library("soxr").resample(samples.T, rate, new_rate).T
        wanted = self._wanted(new_rate) or samples.shape[1]
        self.clip.check_length(samples.shape[1], wanted, "samples")
        padding = max(wanted - samples.shape[1], 0) if self.clip.short == "pad" else 0
        samples = np.pad(samples, ((0, 0), (0, padding))) if padding else samples[:, :wanted]
        return Sound(np.ascontiguousarray(samples[0] if self.mono else samples), new_rate, padding)

    def _wanted(self, rate: int) -> int | None:
        return None if self.seconds is None else max(round(self.seconds * rate), 1)

    def _span(
        self, length: int, rate: int, channels: int, rng: np.random.Generator | None
    ) -> tuple[int, int]:
        """The first sample to take and how many, once that is known to be within the limits."""
        if not 0 < rate <= _HIGHEST_RATE:
            raise Reject("corrupt", f"it claims {rate:,} samples a second")
        new_rate = self.sample_rate or rate
        wanted = self._wanted(new_rate)
        count = length if wanted is None else math.ceil(wanted * rate / new_rate)
        if isinstance(self.clip.start, str):
            first = int(self.clip.share(rng) * (max(length - count, 0) + 1))
        else:
            first = min(round(self.clip.start * rate), length)
        count = min(count, length - first)
        self.clip.check_duration(count / rate)
        check_decoded_bytes(4 * channels * max(count, wanted or count * new_rate / rate))
        return first, count

    def _read_lossless(
        self, file: BinaryIO, rng: np.random.Generator | None
    ) -> tuple[Samples, int] | None:
        """None if the file is for FFmpeg to try."""
        if not (_LOSSLESS.match(file.read(12)) or _is_one_page_of_vorbis(file)):
            return None
        file.seek(0)
        soundfile = _library("soundfile")
        try:
            sound = soundfile.SoundFile(_for_libsndfile(file))
        except soundfile.LibsndfileError:
            return None
        with sound:
            if not 0 < sound.frames < _UNKNOWN_LENGTH or sound.subtype.startswith("MPEG"):
                return None
            first, count = self._span(sound.frames, sound.samplerate, sound.channels, rng)
            try:
                if first + count < sound.frames and sound.format == "FLAC":
                    sound.seek(sound.frames - 1)  # which fails if the end is missing
                if sound.seekable():
                    sound.seek(first)
                else:
                    collections.deque(sound.blocks(2**16, frames=first), 0)
                dtype = "int16" if sound.subtype == "PCM_16" else "float32"
                samples = sound.read(count, dtype, always_2d=True)
            except soundfile.LibsndfileError as error:
                raise Reject("corrupt", f"it is cut or damaged: {error.error_string}") from error
            if len(samples) < count:
                raise Reject("corrupt", f"only {len(samples):,} of {count:,} samples are there")
            return samples.T, sound.samplerate

    def _read_compressed(
        self, file: BinaryIO, rng: np.random.Generator | None
    ) -> tuple[Samples, int]:
        with contextlib.closing(open_container(file, AUDIO_FORMATS)) as container:
            if not container.streams.audio:
                raise Reject("no_audio", "the file has no sound track")
            stream = container.streams.audio[0]
            if stream.codec_context is None:
                raise Reject("corrupt", "FFmpeg has no decoder for its sound track")
            stream.codec_context.thread_count = 1  # the engine's workers fill the cores
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
            packets = self._packets(container, stream)
            samples, rate = self._decoded(packets)
            if container.format.name == "ogg":  # its reader passes over damaged pages
                _refuse_gaps(packets, samples.shape[1] / rate)
            elif "mp4" in container.format.name and stream.duration:
                stated = round(stream.duration * stream.time_base * rate)
                if samples.shape[1] - stated < _AAC_FRAME:  # the encoder filled up its last one
                    samples = samples[:, :stated]
        first, count = self._span(samples.shape[1], rate, len(samples), rng)
        return samples[:, first : first + count], rate

    def _packets(self, container: Any, stream: Any) -> list[Any]:
        """All are read before any is decoded, since a header's duration may be a guess."""
        packets, seconds, tick = [], 0.0, float(stream.time_base)
        decoder, demuxed = stream.codec_context, container.demux(stream)
        while run := list(itertools.islice(demuxed, _PACKETS_PER_CHECK)):
            durations = ((packet.duration or 0) * tick for packet in run)
            seconds += sum(x for x in durations if 0 < x < _LONGEST_PACKET_SECONDS)
            self._check_so_far(seconds, decoder.sample_rate, decoder.layout)
            packets += run
        return packets

    def _check_so_far(self, seconds: float, rate: int, layout: Any) -> None:
        self.clip.check_duration(seconds - _MOST_LOST_SECONDS)
        check_decoded_bytes(4 * seconds * rate * layout.nb_channels)

    def _decoded(self, packets: list[Any]) -> tuple[Samples, int]:
        """The queue is emptied often. Growing to hold all, it costs as much as the decoder."""
        queue, parts = pyav().AudioFifo(), []
        for first in range(0, len(packets), _PACKETS_PER_CHECK):
            for packet in packets[first : first + _PACKETS_PER_CHECK]:
                for frame in packet.decode():
                    frame.pts = None  # or the queue insists on times without gaps
                    try:
                        queue.write(frame)
                    except ValueError:
                        raise Reject("corrupt", "its rate or its channels change midway") from None
            if queue.samples:
                part = queue.read()
                # The packets' durations may be false.
                seconds = queue.samples_written / max(part.rate, 1)
                self._check_so_far(seconds, part.rate, part.layout)
                parts.append(_samples_of(part))
        if not parts:
            raise Reject("corrupt", "no sample of it can be decoded")
        return np.concatenate(parts, axis=1), queue.sample_rate


def _samples_of(frame: Any) -> Samples:
    if frame.format.is_planar and frame.layout.nb_channels >= 8:  # which crashes PyAV 17
        [frame] = pyav().AudioResampler(frame.format.packed).resample(frame)
    samples: Samples = frame.to_ndarray()
    return samples if frame.format.is_planar else samples.reshape(-1, frame.layout.nb_channels).T


def _is_one_page_of_vorbis(file: BinaryIO) -> bool:
    """FFmpeg times Vorbis by its first page of sound, but not if that is also the last.

    It then drops the last samples, or keeps the encoder's filling.
    """
    file.seek(28)
    if file.read(7) != b"\x01vorbis":
        return False
    file.seek(0)
    while len(head := file.read(_OGG_PAGE.size)) == _OGG_PAGE.size:
        mark, samples, segments = _OGG_PAGE.unpack(head)
        if mark != b"OggS":
            break
        file.seek(sum(file.read(segments)), os.SEEK_CUR)
        if samples > 0:
            return not file.read(1)
    return False


def _for_libsndfile(file: BinaryIO) -> BinaryIO | int:
    """With a descriptor, it reads without the GIL. It closes the one that it is given."""
    if isinstance(file, io.BytesIO):
        data = file.getvalue()
        # FLAC is read a few kB at a time, and a short file is copied in a fraction of that.
        if not (data.startswith(b"fLaC") and len(data) <= _COPIED_BYTES and _HAS_MEMORY_FILES):
            return file
        with open(os.memfd_create("shardpipe"), "w+b") as copy:
            copy.write(data)
            copy.flush()
            return _for_libsndfile(copy)
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return os.dup(file.fileno())


def _refuse_gaps(packets: list[Any], seconds: float) -> None:
    times = [packet.pts for packet in packets if packet.pts is not None]
    span = float((times[-1] - times[0]) * packets[0].time_base) if times else 0
    if span - seconds > _MOST_LOST_SECONDS:
        raise Reject("corrupt", f"{span - seconds:.1f} s of it are damaged")


def _as_floats(stored: Samples, mono: bool) -> NDArray[np.float32]:
    """Full scale is 1. Adding rows is many times as fast as a mean over interleaved channels."""
    is_mixed = mono and len(stored) > 1
    samples = np.array(stored[:1] if mono else stored, np.float32, order="C")
    for channel in stored[1:] if is_mixed else ():
        samples += channel
    full_scale = 1 if stored.dtype.kind == "f" else 2 ** (8 * stored.itemsize - 1)
    if (divisor := full_scale * (len(stored) if mono else 1)) > 1:
        samples *= 1 / divisor
    return samples - 1 if stored.dtype.kind == "u" else samples
