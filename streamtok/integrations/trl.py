"""TRL's `SFTTrainer` and `DPOTrainer`, with pipelines as their datasets.

TRL keeps the model, the adapters, the loss and the metrics. The pipeline replaces its preparation
of the data, so the options for that are refused where they would ask for something else.
"""

import inspect
from contextlib import nullcontext
from typing import Any, cast

import datasets
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from trl.trainer import dpo_trainer, sft_trainer

from streamtok.batch import Batch
from streamtok.integrations import probes
from streamtok.integrations.causal_lm import counted_targets
from streamtok.integrations.hooks import changed
from streamtok.integrations.huggingface import Trainer
from streamtok.pipeline import Pipeline
from streamtok.rows.collate import IGNORED_LABEL

__all__ = ["DPOTrainer", "SFTTrainer"]

# An option that is set, and what does its work for a pipeline.
_REPLACED = {
    "packing": "Use st.packed for the rows.",
    "eval_packing": "Use st.packed for the rows.",
    "formatting_func": "Format the text before st.tokenize.",
    "chat_template_path": "Give st.tokenize the chat_template, and set it on the tokenizer.",
    "precompute_ref_log_probs": "With LoRA the reference model takes no memory of its own.",
}
_MASK_OPTIONS = "assistant_only_loss", "completion_only_loss"


class _PipelineTrainer(Trainer):
    """Builds TRL's trainer around a dataset of one row, since it accepts no other type."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        parent = next(base for base in type(self).__mro__ if base.__module__.startswith("trl."))
        given = inspect.signature(parent).bind(*args, **kwargs).arguments
        pipeline, config = given.get("train_dataset"), given.get("args")
        self._stand_in, self._was_given_collator = None, given.get("data_collator") is not None
        if not isinstance(pipeline, Pipeline):
            self._refuse_unbatched(pipeline)
            super().__init__(**given)
            return
        _check_options(pipeline, config, given)
        # Seeing a conversation, TRL makes the model stop at the template's end of turn.
        turn = {"messages": [[{"role": "user", "content": ""}]]} if _has_mask(pipeline) else {}
        self._stand_in = datasets.Dataset.from_dict({"labels": [[0]], **turn})
        asks_for_mask = getattr(config, "assistant_only_loss", False)
        with changed(config, "assistant_only_loss", False) if asks_for_mask else nullcontext():
            super().__init__(**given | {"train_dataset": self._stand_in})
        self.train_dataset = pipeline

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is self._stand_in or isinstance(dataset, Pipeline):
            return dataset
        self._refuse_unbatched(dataset)
        return super()._prepare_dataset(dataset, *args, **kwargs)  # type: ignore[misc]

    def _only_pads(self, collator: Any) -> bool:
        return not self._was_given_collator or super()._only_pads(collator)

    def _divides_by_all(self) -> bool:
        return False


class SFTTrainer(_PipelineTrainer, sft_trainer.SFTTrainer):
    """A `trl.SFTTrainer` whose `train_dataset` and `eval_dataset` may be pipelines.

    The rows are `st.packed`, `st.documents`, `st.windows` or a mixture. The loss covers the tokens
    that the corpus's mask marks.
    """

    def _arguments(self, batch: Batch, *, evaluating: bool) -> dict[str, Any]:
        arguments = super()._arguments(batch, evaluating=evaluating)
        if not {"position_ids", "attention_mask"} & arguments.keys():
            # TRL counts tokens by one of the two.
            arguments["attention_mask"] = torch.ones_like(arguments["input_ids"])
        return arguments

    def _reject_skip_prepare_without_labels(self, named: dict[str, Any], collator: Any) -> None:
        others = {name: data for name, data in named.items() if not isinstance(data, Pipeline)}
        super()._reject_skip_prepare_without_labels(others, collator)


class DPOTrainer(_PipelineTrainer, dpo_trainer.DPOTrainer):
    """A `trl.DPOTrainer` whose `train_dataset` and `eval_dataset` may be pipelines of `st.pairs`.

    `eval_loss` is the mean over pairs. `predict` returns the chosen and the rejected side apart.
    """

    def _arguments(self, batch: Batch, *, evaluating: bool) -> dict[str, Any]:
        if "inputs" not in batch or batch["inputs"].ndim != 3:
            raise ValueError(
                "DPOTrainer compares two answers, and these rows hold one. Build the pipeline on "
                "st.pairs(corpus, max_len)."
            )
        # TRL's layout: whole sequences, all the chosen ones and then all the rejected ones.
        is_answer = F.pad(counted_targets(batch) != IGNORED_LABEL, (1, 0))
        tokens = torch.cat([batch["inputs"][..., :1], batch["targets"]], dim=-1)
        tokens, is_answer = (pairs.transpose(0, 1).flatten(0, 1) for pairs in (tokens, is_answer))
        columns = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        arguments = {
            "input_ids": tokens,
            "attention_mask": (columns <= (columns * is_answer).amax(1, keepdim=True)).long(),
            "completion_mask": is_answer.long(),
        }
        if tokens.shape[1] > (context := probes.context_length(self.model_wrapped)):
            # Nothing is scored on the last column, so any position will do for it.
            arguments["position_ids"] = columns - (columns == context).long()
        return arguments

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        """Leave out filler and pairs with no answer, which TRL would count at a constant loss."""
        is_real, usual = _real_pairs(inputs), cast(Any, super().compute_loss)
        tally = torch.stack([is_real.sum(), (~is_real).sum()])
        counts, left_out = self.accelerator.gather(tally[None]).T.tolist()
        if not any(left_out):
            return usual(model, inputs, return_outputs, *args, **kwargs)
        num_pairs = int(tally[0])
        # The other processes wait for this one's passes, so it makes them even with no pair.
        is_real[0] |= num_pairs == 0
        kept = {key: value[is_real.repeat(2)] for key, value in inputs.items()}
        kept["completion_mask"][:, -1] |= num_pairs == 0
        with changed(self.accelerator, "gather", self._uneven_gather(counts, num_pairs)):
            result = usual(model, kept, return_outputs, *args, **kwargs)
        # Gradients are averaged over processes, so this makes every pair weigh the same.
        share = num_pairs * len(counts) / max(1, sum(counts)) if model.training else 1
        return (result[0] * share, result[1]) if return_outputs else result * share

    def _uneven_gather(self, counts: list[int], num_pairs: int) -> Any:
        """TRL gathers its metrics as sums, or as one value for each pair."""
        gather, most = self.accelerator.gather, max(1, *counts)

        def uneven(values: Tensor) -> Tensor:
            if values.ndim == 0:
                return gather(values * (num_pairs > 0))
            parts = gather(F.pad(values.detach(), (0, most - len(values)))).split(most)
            real = torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
            return real if len(real) else values.new_zeros(1)

        return uneven

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if self._evaluation is None or prediction_loss_only:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        loss = super().prediction_step(model, inputs, True, *args, **kwargs)[0]
        arguments = {key: value for key, value in inputs.items() if key != "completion_mask"}
        labels = inputs["input_ids"].where(inputs["completion_mask"] > 0, IGNORED_LABEL)
        with torch.no_grad(), self.compute_loss_context_manager():
            return loss, model(**arguments, use_cache=False).logits.chunk(2), labels.chunk(2)

    def _count_scored(self, inputs: dict[str, Any]) -> Tensor:
        return _real_pairs(inputs).sum()


def _real_pairs(inputs: dict[str, Tensor]) -> Tensor:
    return inputs["completion_mask"].any(1).view(2, -1).any(0)


def _has_mask(pipeline: Pipeline) -> bool:
    return any(corpus.stores_mask for corpus in pipeline.rows.corpora)


def _check_options(pipeline: Pipeline, config: Any, given: dict[str, Any]) -> None:
    for name, instead in _REPLACED.items():
        if given.get(name) or getattr(config, name, None):
            raise ValueError(f"{name} does not apply to a pipeline, so leave it out. {instead}")
    if config is None or not pipeline.rows.corpora:
        return
    asked = [name for name in _MASK_OPTIONS if getattr(config, name, None)]
    if asked and not _has_mask(pipeline):
        raise ValueError(
            f"{asked[0]} is set, but the corpus has no mask, so the prompts would be trained on "
            "too. Tokenize the conversations with st.tokenize, which marks the answers."
        )
    if getattr(config, "completion_only_loss", None) is False and not asked and _has_mask(pipeline):
        raise ValueError(
            "completion_only_loss=False asks to train on the prompts too, but the corpus's mask "
            'leaves them out. Leave the option out, or tokenize with train_on="all".'
        )
    limit, default = getattr(config, "max_length", None), getattr(type(config), "max_length", None)
    if limit not in (None, default) and limit < (row_tokens := pipeline.rows.layout.columns):
        raise ValueError(
            f"max_length is {limit}, but the pipeline's rows have up to {row_tokens} tokens and "
            "are not cut again. Build the rows with that length, and leave max_length out."
        )
