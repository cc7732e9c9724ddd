"""Files that are plainly not raw tokens, told by their first bytes."""

import re

from streamtok.errors import DataError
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


def refuse_foreign(file: File, head: bytes, *, may_be_text: bool) -> None:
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
