"""Slow, plain versions of the document rows, and ways to store and read test corpora."""

import numpy as np

import streamtok as st

BOS, EOS = 1, 2
KEYS = ("inputs", "targets", "loss_mask", "segment_ids", "position_ids")


def split_at_separators(tokens, eos_id=None, bos_id=None):
    documents = [[]]
    for token in tokens:
        if token == bos_id:
            documents.append([])
        documents[-1].append(token)
        if token == eos_id != bos_id:
            documents.append([])
    return [document for document in documents if document]


def all_pairs(documents, bos_id=None, mask=None):
    """Return (document, input, target, counts, crosses) for each pair of neighbouring tokens."""
    tokens = [token for document in documents for token in document]
    owners = [number for number, document in enumerate(documents) for _ in document]
    pairs = []
    for at in range(len(tokens) - 1):
        crosses = owners[at] != owners[at + 1]
        counts = (not crosses or tokens[at + 1] == bos_id) and (mask is None or mask[at + 1])
        pairs.append((owners[at], tokens[at], tokens[at + 1], bool(counts), crosses))
    return pairs


def row_of(pieces, width, pad_id=0):
    columns = [
        (token, target, counts, segment, position)
        for segment, piece in enumerate(pieces, 1)
        for position, (_, token, target, counts, _) in enumerate(piece)
    ]
    columns += [(pad_id, pad_id, False, 0, 0)] * (width - len(columns))
    return dict(zip(KEYS, map(list, zip(*columns, strict=True)), strict=True))


def by_document(pairs):
    grouped = {}
    for pair in pairs:
        grouped.setdefault(pair[0], []).append(pair)
    return list(grouped.values())


def masked_windows(pairs, seq_len, stride):
    starts = range(0, len(pairs) - seq_len + 1, stride)
    return [row_of(by_document(pairs[start : start + seq_len]), seq_len) for start in starts]


def pieces_of(pairs, limit, overflow, bos_id=None):
    pieces = []
    for document in by_document(pair for pair in pairs if bos_id is not None or not pair[4]):
        if overflow == "split":
            pieces += [document[at : at + limit] for at in range(0, len(document), limit)]
        elif overflow == "truncate" or len(document) <= limit:
            pieces.append(document[:limit])
    return pieces


def pack(pieces, capacity):
    waiting, rows, room = list(pieces), [], 0
    while waiting:
        fitting = [at for at, piece in enumerate(waiting[:32]) if len(piece) <= room]
        if not fitting:
            rows.append([])
            room = capacity
            continue
        chosen = 0 if 0 in fitting else max(fitting, key=lambda at: len(waiting[at]))
        rows[-1].append(waiting.pop(chosen))
        room -= len(rows[-1][-1])
    return rows


def batches(rows, batch_size, **options):
    options = {"shuffle": False, "last_batch": "keep", "output": "numpy"} | options
    return list(st.Pipeline(rows, batch_size, **options))


def listed(delivered):
    """Return the rows of some batches, each as a dict of lists."""
    return [
        {key: batch[key][row].tolist() for key in KEYS}
        for batch in delivered
        for row in range(len(batch["inputs"]))
    ]


def counted_pairs(delivered):
    return sorted(
        pair
        for batch in delivered
        for pair in zip(
            batch["inputs"][batch["loss_mask"]].tolist(),
            batch["targets"][batch["loss_mask"]].tolist(),
            strict=True,
        )
    )


def counting_documents(lengths):
    """Documents that end in EOS and share no other id, so that a pair shows where it came from."""
    ends = np.cumsum(lengths)
    tokens = np.arange(10, 10 + ends[-1])
    tokens[ends - 1] = EOS
    return np.split(tokens, ends[:-1])


def pairs_within(documents):
    return sorted(
        pair
        for document in documents
        for pair in zip(document[:-1].tolist(), document[1:].tolist(), strict=True)
    )


def in_memory(documents, **options):
    return st.open_corpus(np.concatenate(documents), **{"eos_id": EOS} | options)


def write_raw(folder, documents, num_shards=1, dtype="uint32"):
    folder.mkdir(exist_ok=True)
    for number, part in enumerate(np.array_split(np.concatenate(documents), num_shards)):
        part.astype(dtype).tofile(folder / f"part_{number}.bin")
    return folder


ROW_TYPES = {
    "windows": lambda corpus: st.windows(corpus, 16, document_masks=True),
    "documents": lambda corpus: st.documents(corpus, 16, pad_id=0, multiple_of=16),
    "packed": lambda corpus: st.packed(corpus, 16, pad_id=0),
}
