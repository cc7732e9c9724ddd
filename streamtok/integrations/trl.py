"""TRL's trainers, with corpora, rows or pipelines as their datasets.

TRL keeps the model, the adapters, the loss and the metrics. A pipeline replaces its preparation
of the data, so the options for that are refused where they would ask for something else.
"""

import inspect
import logging
from contextlib import nullcontext
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn
from torch.nn import functional as F
from trl.chat_template_utils import (
    get_chat_template_end_of_turn_token_id,
    get_training_chat_template,
)
from trl.trainer import dpo_trainer, reward_trainer, sft_trainer

from streamtok.batch import Batch
from streamtok.corpus import Corpus
from streamtok.integrations import probes, routers
from streamtok.integrations.causal_lm import counted_targets, whole_documents
from streamtok.integrations.huggingface import Trainer
from streamtok.integrations.huggingface.rows import sets_max_length
from streamtok.pipeline import Pipeline
from streamtok.rows import Rows, pairs
from streamtok.rows.collate import IGNORED_LABEL
from streamtok.space.columns import column_names
from streamtok.storage import with_session

__all__ = ["DPOTrainer", "RewardTrainer", "SFTTrainer"]

_log = logging.getLogger("streamtok")
_Ours = Corpus | Rows | Pipeline
# Options for preparing the data, and what does their work for ours.
_REPLACED = {
    "formatting_func": "Format the text before st.tokenize.",
    "chat_template_path": "Give st.tokenize the chat_template.",
    "precompute_ref_log_probs": "With LoRA the reference model takes no memory of its own.",
    "truncation_mode": "Documents are cut at their end.",
}
_NOT_APPLIED = "dataset_text_field", "pad_to_multiple_of", "shuffle_dataset"


class _PipelineTrainer(Trainer):
    """Builds TRL's trainer around a dataset of one row, since it accepts no other type."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        parent = next(base for base in type(self).__mro__ if base.__module__.startswith("trl."))
        given = inspect.signature(parent).bind(*args, **kwargs).arguments
        data, config = given.get("train_dataset"), given.get("args")
        self._stand_in, self._was_given_collator = None, given.get("data_collator") is not None
        self._asks_for_mask = getattr(config, "assistant_only_loss", False)
        if not isinstance(data, _Ours):
            super().__init__(**given)
            return
        _check_options(data, config, given)
        # By these columns, TRL will not score the prompts in a dataset of its own kind.
        self._stand_in = Dataset.from_list([{"labels": [0], "prompt": "", "completion": ""}])
        without_mask = patch.object(config, "assistant_only_loss", False)
        with without_mask if self._asks_for_mask else nullcontext():
            super().__init__(**given | {"train_dataset": self._stand_in})
        self.train_dataset = data
        self._take_datasets()
        if getattr(config, "eos_token", None):
            _check_endings(cast(Pipeline, self.train_dataset).rows, self.processing_class)

    def _prepare_dataset(self, dataset: Any, processor: Any, args: Any, *others: Any) -> Any:
        if dataset is self._stand_in or isinstance(dataset, _Ours):
            return dataset
        if self._asks_for_mask:  # That was kept from TRL, which then chose no template for it.
            template = get_training_chat_template(processor, require_prefix_preservation=False)
            args.assistant_only_loss, self.chat_template = True, template
        return super()._prepare_dataset(dataset, processor, args, *others)  # type: ignore[misc]

    def _only_pads(self, collator: Any) -> bool:
        return not self._was_given_collator or super()._only_pads(collator)


class SFTTrainer(_PipelineTrainer, sft_trainer.SFTTrainer):
    """A `trl.SFTTrainer` whose datasets may be corpora, rows or pipelines.

    The rows are `st.packed`, `st.documents`, `st.windows` or a mixture. The loss covers the tokens
    that the corpus's mask marks.
    """

    def _arguments(self, batch: Batch, *, evaluating: bool) -> dict[str, Any]:
        arguments = super()._arguments(batch, evaluating=evaluating)
        tokens = arguments["input_ids"]
        # TRL counts tokens by one of the two. A mask would put padding back in a router's loss.
        if not {"position_ids", "attention_mask"} & arguments.keys():
            ones = torch.ones_like(tokens)
            if routers.REAL_TOKENS in arguments:
                arguments["position_ids"] = ones.cumsum(1) - 1
            else:
                arguments["attention_mask"] = ones
        if "targets" in batch and "attention_mask" not in batch and not evaluating:
            loader, is_real = cast(Any, self._loader), routers.real_inputs(batch)
            # TRL will count these tokens. A document, or a window, has one more than its inputs.
            is_window = loader.dataset.layout.is_one_span or "position_ids" not in batch
            firsts = is_real[:, 0] if is_window else is_real & (batch["position_ids"] == 0)
            miscounted = self.accelerator.gather(is_real.sum() + firsts.sum() - tokens.numel())
            self._total_train_tokens += int(miscounted.sum()) // loader.peers
        return arguments

    def _take_template(self, pipeline: Pipeline) -> None:
        """As TRL does when it sees conversations, make the model stop at their end of turn."""
        super()._take_template(pipeline)
        processor: Any = self.processing_class
        if processor.chat_template and any(corpus.stores_mask for corpus in pipeline.rows.corpora):
            config = cast(Any, self.model).generation_config
            stops = config.eos_token_id
            stops = [stops] if isinstance(stops, int) else stops or []
            if (end := get_chat_template_end_of_turn_token_id(processor)) not in (None, *stops):
                config.eos_token_id = [*stops, end]

    def _reject_skip_prepare_without_labels(self, named: dict[str, Any], collator: Any) -> None:
        others = {name: data for name, data in named.items() if not isinstance(data, _Ours)}
        super()._reject_skip_prepare_without_labels(others, collator)


class _PairTrainer(_PipelineTrainer):
    """`eval_loss` is the mean over pairs. `predict` gives the chosen and rejected sides apart."""

    def _arguments(self, batch: Batch, *, evaluating: bool) -> dict[str, Any]:
        """TRL's layout: whole sequences, all the chosen ones and then all the rejected ones."""
        if "inputs" not in batch or batch["inputs"].ndim != 3:
            raise ValueError(
                f"{type(self).__name__} compares two answers, and these rows hold one. Pass a "
                "corpus of preference pairs, or st.pairs(corpus, max_len)."
            )
        whole = whole_documents(batch)
        is_answer = F.pad(counted_targets(batch) != IGNORED_LABEL, (1, 0))
        tokens, is_real, is_answer = (
            sides.transpose(0, 1).flatten(0, 1)
            for sides in (whole["inputs"], whole["segment_ids"] > 0, is_answer)
        )
        is_real[:, 0] = True  # Even filler needs a token to attend to.
        arguments = {
            "input_ids": tokens,
            "attention_mask": is_real.long(),
            "completion_mask": is_answer.long(),
        }
        if tokens.shape[1] > (context := probes.context_length(self.model_wrapped)):
            # The last column may be one past the context, and then shares the position before it.
            columns = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
            arguments["position_ids"] = columns - (columns == context).long()
        return arguments

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        """Leave out filler and pairs with no answer, which TRL would count at a constant loss."""
        usual = cast(Any, super().compute_loss)
        if "completion_mask" not in inputs:  # TRL's own data for a reward model.
            return usual(model, inputs, return_outputs, *args, **kwargs)
        is_real = _real_pairs(inputs)
        tally = torch.stack([is_real.sum(), (~is_real).sum()])
        counts, left_out = self.accelerator.gather(tally[None]).T.tolist()
        if not any(left_out):
            return usual(model, self._for_loss(inputs), return_outputs, *args, **kwargs)
        num_pairs = int(tally[0])
        # The other processes wait for this one's passes, so it makes them even with no pair.
        is_real[0] |= num_pairs == 0
        kept = {key: value[is_real.repeat(2)[: len(value)]] for key, value in inputs.items()}
        kept["completion_mask"][:, -1] |= num_pairs == 0
        gather = partial(_gather_uneven, counts=num_pairs > 0)
        with patch.object(self.accelerator, "gather", gather):
            result = usual(model, self._for_loss(kept), return_outputs, *args, **kwargs)
        # Gradients are averaged over processes, so this makes every pair weigh the same.
        share = num_pairs * len(counts) / max(1, sum(counts)) if model.training else 1
        return (result[0] * share, result[1]) if return_outputs else result * share

    def _for_loss(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return inputs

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


class DPOTrainer(_PairTrainer, dpo_trainer.DPOTrainer):
    """A `trl.DPOTrainer` whose datasets may be corpora, rows or pipelines of preference pairs."""

    def _sums_over_step(self) -> bool:
        """Some other losses sort a batch, or take a mean over its tokens."""
        return set(self.loss_types) <= {"sigmoid", "hinge", "ipo"}


class RewardTrainer(_PairTrainer, reward_trainer.RewardTrainer):
    """A `trl.RewardTrainer` whose datasets may be corpora, rows or pipelines of preference pairs.

    A stored column `margin` is each pair's margin.
    """

    def _pairs(self, corpus: Corpus, max_len: int) -> Rows:
        margin = [name for name in column_names(corpus) if name == "margin"]
        return pairs(corpus, max_len, overflow="drop", columns=margin)

    def _loader_of(self, dataset: Any, kind: Any) -> Any:
        loader = super()._loader_of(dataset, kind)
        corpora = () if loader is None else loader.dataset.corpora
        is_stored = any("margin" in column_names(corpus) for corpus in corpora)
        if is_stored and "margin" not in loader.dataset.layout.stored.dtypes:
            raise ValueError('The stored margin would be lost. Give the rows columns=["margin"].')
        return loader

    def _arguments(self, batch: Batch, *, evaluating: bool) -> dict[str, Any]:
        arguments = super()._arguments(batch, evaluating=evaluating)
        # The model scores the last token that is not its own pad token.
        pad_id = probes.setting(self.model_wrapped, "pad_token_id")
        arguments["input_ids"].masked_fill_(arguments["attention_mask"] == 0, pad_id)
        return arguments | ({"margin": batch["margin"].float()} if "margin" in batch else {})

    def _for_loss(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: value for key, value in inputs.items() if key != "completion_mask"}

    def _sums_over_step(self) -> bool:
        return True


def _gather_uneven(values: Tensor, *, counts: bool) -> Tensor:
    """Gather one of TRL's metrics, of any length, from the processes where it `counts`."""
    parts = gather_object([values.detach().flatten().cpu()] if counts else [])
    return torch.cat(parts) if parts else values.new_zeros(1)


def _real_pairs(inputs: dict[str, Tensor]) -> Tensor:
    return inputs["completion_mask"].any(1).view(2, -1).any(0)


def _hides_prompts(corpus: Corpus) -> bool:
    """Go by the start of the mask. With train_on="all" it hides only lone tokens, such as a BOS."""
    if not corpus.stores_mask:
        return False
    stop = min(corpus.num_tokens, 1 << 16)
    is_hidden = with_session(lambda session: corpus.fetch(session, 0, stop, "mask")) == 0
    return bool((is_hidden[:-1] & is_hidden[1:]).any())


def _check_endings(rows: Rows, processor: Any) -> None:
    """TRL would end each text with `eos_token`, and we cannot add it."""
    tokenizer = getattr(processor, "tokenizer", processor)
    for corpus in rows.corpora:
        # A chat template may write a little after it, such as a newline.
        ending = corpus.read(max(0, corpus.num_tokens - 4), corpus.num_tokens)
        if tokenizer.eos_token_id not in ending:
            raise ValueError(
                f"eos_token is {tokenizer.eos_token!r}, but the corpus's documents do not end with "
                "that. Set it on the tokenizer that you give st.tokenize, or leave it out."
            )


def _check_options(data: _Ours, config: Any, given: dict[str, Any]) -> None:
    def is_set(name: str) -> bool:
        value = given.get(name) or getattr(config, name, None)
        return value not in (None, False, getattr(type(config), name, None))

    rows = data.rows if isinstance(data, Pipeline) else data
    corpora = [rows] if isinstance(rows, Corpus) else rows.corpora
    refused = {name: instead for name, instead in _REPLACED.items() if is_set(name)}
    if is_set("packing") and not (isinstance(rows, Corpus) and "bfd" in config.packing_strategy):
        refused["packing"] = 'It takes a corpus and "bfd". Otherwise use st.packed or st.windows.'
    asked = [*filter(is_set, ("assistant_only_loss", "completion_only_loss"))]
    if corpora and asked and not any(map(_hides_prompts, corpora)):
        refused[asked[0]] = 'No mask hides the prompts. Tokenize chats, without train_on="all".'
    wants_prompts = getattr(config, "completion_only_loss", None) is False and not asked
    if wants_prompts and any(map(_hides_prompts, corpora)):
        refused["completion_only_loss"] = 'To learn the prompts too, tokenize with train_on="all".'
    row_tokens = rows.layout.columns if corpora and isinstance(rows, Rows) else 0
    if sets_max_length(config) and config.max_length < row_tokens:
        refused["max_length"] = "Rows are not cut again. Pass the corpus, or build shorter rows."
    for name, instead in refused.items():
        raise ValueError(f"{name} does not fit this data, so leave it out. {instead}")
    for name in filter(is_set, _NOT_APPLIED):
        _log.warning("%s is not applied to data that has been tokenized already.", name)
