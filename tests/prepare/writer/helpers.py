import functools
import itertools

import numpy as np

import streamtok as st
from streamtok.prepare.writer import folders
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


def seen(source, **options):
    """The documents that a reader gets, or None if it is refused."""
    try:
        return documents_of(st.open_corpus(source, dtype="uint16", **options))
    except st.DataError:
        return None


def names_in(folder, options):
    destination = folders.open_folder(folder, options.get("storage_options"))
    return sorted([*destination.files(), *destination.files(".train.drafts")])


class Killed(BaseException):
    pass


def every_step(method, name):
    return True


def before_each_step(act, patch, counts=every_step):
    """Call `act` with a rising number before each change that is made to a folder."""
    steps = itertools.count()

    def watched(real):
        @functools.wraps(real)
        def method(folder, *arguments):
            leaves_drafts = real.__name__ == "move" and arguments[0].startswith(".")
            if counts(real.__name__, arguments[leaves_drafts]):
                act(next(steps))
            return real(folder, *arguments)

        return method

    patch.setattr(folders, "_CALLS_AT_ONCE", 1)
    wrap_methods(patch, watched, "create", "put", "put_first", "move", "remove")


def wrap_methods(patch, wrapper, *names):
    for kind in (folders.Folder, folders.LocalFolder):
        for name in vars(kind).keys() & names:
            patch.setattr(kind, name, wrapper(getattr(kind, name)))


def kill_at(step, patch, counts=every_step):
    """From that step on nothing more happens to the folder, not even cleaning up."""

    def act(now):
        if now >= step:
            raise Killed

    before_each_step(act, patch, counts)


def kill_before(method, name_ending, patch):
    """Likewise, from the first such step on a file whose name ends so."""
    is_dead = False

    def counts(this_method, name):
        nonlocal is_dead
        is_dead |= this_method == method and name.endswith(name_ending)
        return is_dead

    kill_at(0, patch, counts)


def interrupt_at(step, patch):
    def act(now):
        if now == step:
            raise KeyboardInterrupt

    before_each_step(act, patch)
