"""Headerless shards, as nanoGPT writes them: nothing but little-endian tokens.

Any file could be one, so this format comes last, and refuses what is plainly something else.
"""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamtok.errors import DataError
from streamtok.formats.base import OpenOptions, Probe, contiguous
from streamtok.formats.layout import DTYPES
from streamtok.formats.shard import Shard
from streamtok.storage import File

_KINDS = {
    rb"\x1f\x8b\x08[\0-\x1f].{4}[\0\2\4][\0-\x13\xff]": "compressed with gzip. Unpack it",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it",
    rb"\xfd7zXZ\0|BZh\d1AY&SY|\x04\x22\x4d\x18[\x40-\x7f]": "xz, bzip2 or LZ4 data. Unpack it",
    rb"7z\xbc\xaf\x27\x1c|.{257}ustar[\0 ]": "an archive. Unpack it",
    rb"PK\x03\x04.\0": "a zip archive, such as a PyTorch checkpoint or a .npz",
    rb"\x80\x02\x8a\x0al\xfc|\x80[\x04\x05]\x95.{4}\0{4}[}\](\x8c]": "a pickle",
    rb'.{4}\0{4}\{"[ -~]{8}': "a safetensors file",
    rb"\x89HDF\r\n|GGUF.\0\0\0|SQLite format 3|\x89PNG\r\n|%PDF-\d": "not tokens",
    rb"MMIDIDX\0\0|TNTIDX\0\0": "a Megatron index whose .bin is missing. Copy that beside it",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer, not the data. Run `git annex get`",
}
_ANY_KIND = re.compile(b"|".join(b"(%s)" % pattern for pattern in _KINDS), re.DOTALL)
_MDS_SHARD = re.compile(r"\.mds(\.[^.]+)?$")
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f\x7f]")
_TWO_WORDS = re.compile(rb"[A-Za-z]{3} [A-Za-z]{3}")
_OVERRIDE = "or check_dtype=False if the data really looks like this."


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Parse a `dtype` argument, which must be a type that tokens are stored in."""
    with suppress(TypeError):
        if (parsed := np.dtype(dtype)).name in DTYPES and parsed.isnative:
            return parsed
    raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")


def open_raw(file: File, head: bytes, probe: Probe) -> Shard:
    options = probe.options
    dtype = options.dtype if file.size else options.dtype or np.dtype(np.uint8)
    if options.check_dtype or file not in probe.named:
        _refuse_foreign(file, head, may_be_text=dtype == np.uint8)
    if dtype is None:
        raise DataError(
            f"{file.url} has no header or index, so its dtype cannot be known. Pass the one it was "
            'written with, such as dtype="uint16".'
        )
    if file.size % dtype.itemsize:
        raise DataError(
            f"{file.url} has {file.size:,} bytes, which is not a multiple of {dtype.itemsize}, the "
            f"size of {dtype}. Pass the dtype it was written with, or copy the file again."
        )
    format = "olmo" if file.name.endswith(".npy") else "raw"
    return replace(open_of_width(format, file, head, dtype.itemsize, options), dtype_is_given=True)


def open_of_width(format: str, file: File, head: bytes, width: int, options: OpenOptions) -> Shard:
    """Open a headerless file whose tokens take `width` bytes, having checked its head."""
    if options.dtype is not None and options.dtype.itemsize == width:
        dtype = options.dtype.newbyteorder("<")
    else:
        dtype = np.dtype("<i8" if width == 8 else f"<u{width}")
    sample = np.frombuffer(head, dtype, len(head) // width)
    check_sample(file.url, sample, file.size // width, options)
    return contiguous(format, file, head, dtype)


def _refuse_foreign(file: File, head: bytes, *, may_be_text: bool) -> None:
    """As bytes, text is as good as any tokens, so then it `may_be_text`."""
    count, first = (int.from_bytes(head[at : at + 4], "little") for at in (0, 4))
    is_chunk = file.name.startswith("chunk-") and (first == 4 * (count + 2) or ".zstd" in file.name)
    if is_chunk or _MDS_SHARD.search(file.name):
        kind = "an MDS or LitData shard that no readable index.json lists. Copy that again"
    elif (match := _ANY_KIND.match(head)) and match.lastindex:
        kind = [*_KINDS.values()][match.lastindex - 1]
    elif head[:2] in (b"\x80\2", b"\x80\3") and file.name.endswith((".pt", ".pth", ".ckpt")):
        kind = "a pickle"
    elif not may_be_text and _is_text(head):
        kind = f"text, starting {head[:40]!r}. Download it again, or run `streamtok tokenize`"
    else:
        return
    raise DataError(
        f"{file.url} is {kind}. If it is no shard, leave it out with a pattern or a list. If it "
        "really is raw tokens, name it in a list of files and pass check_dtype=False."
    )


def _is_text(head: bytes) -> bool:
    """Whether a file starts with words. Tokens of two bytes or more soon hold a control code.

    >>> _is_text(b"404: Not Found"), _is_text(b"hBPF8J")
    (True, False)
    """
    is_decodable = 10 * head.decode(errors="replace").count("\ufffd") <= len(head)
    has_words = (len(head) >= 64 and len(head.split()) > 4) or _TWO_WORDS.search(head)
    return bool(is_decodable and has_words and not _CONTROL.search(head))


def check_sample(url: str, sample: NDArray[Any], num_tokens: int, options: OpenOptions) -> None:
    """Check some tokens from an even offset in a file of `num_tokens`.

    The test of width rests on one fact: the high half of an id is far smaller than its low half,
    and neighbouring ids are alike.
    """
    if not options.check_dtype:
        return
    sample = np.ascontiguousarray(sample)
    if sample.itemsize > 1 and _are_floats(sample.view("<u2")):
        raise DataError(
            f"{url} holds what look like floating-point numbers, such as a model's weights, and "
            f"not tokens. Choose the shards with a pattern or a list, {_OVERRIDE}"
        )
    if num_tokens % 2 == 0 and _are_halves(sample):
        how, likely = "wider", {1: "uint16", 2: "uint32", 4: "int64"}[sample.itemsize]
    elif options.vocab_size is None and _are_pairs(sample):  # A vocabulary is the better test.
        how, likely = "narrower", f"uint{4 * sample.itemsize}"
    else:
        return
    raise DataError(
        f"{url}, read as {sample.dtype}, holds ids such as {sample[:8].tolist()}, as happens when "
        f'the real tokens are {how}. Pass the dtype it was written with, probably "{likely}" '
        f"(in LitData, index.json and every item must have it), {_OVERRIDE}"
    )


def _are_halves(sample: NDArray[Any]) -> bool:
    """Whether every other token looks like the high half of a wider one."""
    if len(sample) < 32 or sample.itemsize == 8:
        return False
    lows, highs = sample[0::2], sample[1::2]
    # Vocabularies stay below 32 * 65,536, and common ids below 4 * 65,536. In a list of numbers
    # every second token is small too, but it is a comma or a line end.
    if highs.max() >= (32 if sample.itemsize == 2 else 1) or highs.min() >= 4:
        return False
    is_varied = len(np.unique(lows)) >= 3 * len(np.unique(highs))
    return is_varied and bool((lows > highs.max()).mean() > 0.25)


def _are_pairs(sample: NDArray[Any]) -> bool:
    """Whether the two halves of each id look alike."""
    if sample.itemsize == 1 or len(sample) < (128 if sample.itemsize == 2 else 8):
        return False
    halves = sample.view(f"<u{sample.itemsize // 2}")
    lows, highs = halves[0::2], halves[1::2]
    # Both bytes of a real id take most values, so only small ones are a sign.
    if (sample.itemsize == 2 and halves.max() >= 128) or lows.max() > 4 * int(highs.max()):
        return False
    # Large ids that count up keep their high half from one to the next.
    return len(np.unique(highs)) >= 3 and bool((np.diff(highs) != 0).mean() > 0.25)


def _are_floats(words: NDArray[np.uint16]) -> bool:
    """Whether the words that would hold signs and exponents have both signs, and a usual size."""
    if 16 * np.count_nonzero(words >= 0x8000) < len(words):  # As in most text.
        return False
    for tops in (words, words[1::2], words[3::4]):
        is_usual = (tops & 0x7FFF) - np.uint16(0x0800) < 0x4800
        plus, minus = tops[tops < 0x8000], tops[tops >= 0x8000] & 0x7FFF
        has_both_signs = len(tops) >= 64 and 4 * min(len(plus), len(minus)) > len(tops)
        if has_both_signs and is_usual.mean() >= 0.95 and len(np.unique(tops)) > 24:
            return bool(abs(np.median(plus) - np.median(minus)) < 0x400)
    return False
