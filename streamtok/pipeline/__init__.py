"""The pipeline that users iterate: its cursor, its checkpoints and its two kinds of loop."""

from streamtok.pipeline.pipeline import Pipeline

__all__ = ["Pipeline"]
