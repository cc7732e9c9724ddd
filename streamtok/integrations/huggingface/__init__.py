"""Pipelines for the Hugging Face `Trainer`, and `prepare_pipeline` for Accelerate."""

from streamtok.integrations.accelerator import prepare_pipeline
from streamtok.integrations.causal_lm import model_inputs
from streamtok.integrations.huggingface.trainer import Trainer

__all__ = ["Trainer", "model_inputs", "prepare_pipeline"]
