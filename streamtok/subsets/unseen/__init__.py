"""What a run has not trained on, as corpora for its next stage."""

from streamtok.subsets.unseen.unseen import Unseen, unseen

__all__ = ["Unseen", "unseen"]
