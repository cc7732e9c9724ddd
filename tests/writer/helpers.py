import numpy as np

from streamtok.storage import with_session


def documents_of(corpus):
    tokens = corpus.read(0, corpus.num_tokens)
    return [part.tolist() for part in np.split(tokens, np.cumsum(corpus.document_lengths())[:-1])]


def mask_of(corpus):
    return with_session(lambda s: corpus.fetch(s, 0, corpus.num_tokens, "mask")).tolist()


def contents(folder):
    """Every file below a folder, hidden ones included."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
