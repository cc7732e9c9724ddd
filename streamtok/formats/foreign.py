"""Files that are plainly not raw tokens, told by their first bytes."""

import re

_UNPACK = "Unpack it first: only MDS and LitData shards are read compressed."
_LEAVE_OUT = (
    "Leave it out with a pattern or a list; if it does hold tokens, save them with st.write."
)
_KINDS = {
    rb"\x1f\x8b\x08[\0-\x1f].{4}[\0\2\4][\0-\x13\xff]": f"compressed with gzip. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"compressed with zstd. {_UNPACK}",
    rb"\xfd7zXZ\0": f"compressed with xz. {_UNPACK}",
    rb"BZh\d1AY&SY": f"compressed with bzip2. {_UNPACK}",
    rb"\x04\x22\x4d\x18[\x40-\x7f]": f"compressed with LZ4. {_UNPACK}",
    rb"7z\xbc\xaf\x27\x1c|.{257}ustar[\0 ]": f"an archive. {_UNPACK}",
    rb"PK\x03\x04.\0": f"a zip archive, such as a PyTorch checkpoint or a .npz. {_LEAVE_OUT}",
    rb"\x80\x02\x8a\x0al\xfc|\x80[\x04\x05]\x95.{4}\0{4}[}\](\x8c]": f"a pickle. {_LEAVE_OUT}",
    rb'.{4}\0{4}\{"[ -~]{8}': f"a safetensors file. {_LEAVE_OUT}",
    rb"\x89HDF\r\n|GGUF.\0\0\0|SQLite format 3|\x89PNG\r\n|%PDF-\d": f"not tokens. {_LEAVE_OUT}",
    rb"MMIDIDX\0\0|TNTIDX\0\0": "a Megatron index whose .bin is missing. Copy that beside it.",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`.",
    rb"/annex/objects/": "a git-annex pointer, not the data. Run `git annex get`.",
}
_ANY_KIND = re.compile(b"|".join(b"(%s)" % pattern for pattern in _KINDS), re.DOTALL)
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f\x7f]")
_TWO_WORDS = re.compile(rb"[A-Za-z]{3} [A-Za-z]{3}")


def describe(head: bytes) -> str | None:
    """Say what a file is, and what to do about it, if it starts as a known kind of file does."""
    match = _ANY_KIND.match(head)
    return [*_KINDS.values()][match.lastindex - 1] if match and match.lastindex else None


def is_text(head: bytes) -> bool:
    """Whether a file starts with words. Tokens of two bytes or more soon hold a control code.

    >>> is_text(b"404: Not Found"), is_text(b"hBPF8J")
    (True, False)
    """
    is_decodable = 10 * head.decode(errors="replace").count("\ufffd") <= len(head)
    has_words = (len(head) >= 64 and len(head.split()) > 4) or _TWO_WORDS.search(head)
    return bool(is_decodable and has_words and not _CONTROL.search(head))
