"""Our `Trainer`: it takes its batches from pipelines, and refuses arguments that ask for others."""

from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.trainer_utils import get_last_checkpoint

from streamtok.batch import Batch
from streamtok.corpus import Corpus
from streamtok.corpus.vocabulary import describe_vocabulary, require_one_vocabulary
from streamtok.integrations import cursor
from streamtok.integrations.accelerator import EvaluationLoader, TrainingLoader, deepspeed_config
from streamtok.integrations.causal_lm import model_inputs
from streamtok.integrations.huggingface.evaluating import EvaluatingTrainer
from streamtok.integrations.huggingface.resuming import ResumingTrainer
from streamtok.pipeline import Pipeline
from streamtok.rows import Rows


class Trainer(ResumingTrainer, EvaluatingTrainer):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` may be pipelines.

    A pipeline decides its own batch size, order and sharding. Each checkpoint holds its state, and
    resuming reads none of the batches before it. An endless pipeline needs `max_steps`. Evaluation
    and prediction take each row of a pipeline once, in stored order, and leave its cursor alone.
    """

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        pipeline = self.train_dataset
        if isinstance(pipeline, Pipeline):
            cursor.begin_run(pipeline)
            self._check_arguments(pipeline)
            self._check_tokenizer(pipeline)
            self._adopt_batch_size(pipeline)
            for dataset in self._evaluations() if self.args.eval_strategy != "no" else []:
                self._loader_of(dataset, EvaluationLoader)  # Fail now, and not hours into the run.
            checkpoint = resume_from_checkpoint
            if checkpoint is True:
                checkpoint = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
            self._position(pipeline, Path(checkpoint) if checkpoint else None)
            cursor.check_epochs_alike(pipeline)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        self._loader = self._loader_of(self.train_dataset, TrainingLoader)
        return super().get_train_dataloader() if self._loader is None else self._loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str):
            chosen = self.eval_dataset[chosen]  # type: ignore[index]
        loader = self._loader_of(chosen, EvaluationLoader)
        return super().get_eval_dataloader(eval_dataset) if loader is None else loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        loader = self._loader_of(test_dataset, EvaluationLoader)
        return super().get_test_dataloader(test_dataset) if loader is None else loader

    def _loader_of(self, dataset: object, kind: type[TrainingLoader | EvaluationLoader]) -> Any:
        """Return a pipeline's loader, or None for a dataset that is the usual trainer's to load."""
        self._refuse_unbatched(dataset)
        if not isinstance(dataset, Pipeline):
            return None
        convert = partial(self._arguments, evaluating=kind is EvaluationLoader)
        return kind(dataset, self.accelerator, self.model_wrapped, convert)

    def _arguments(self, batch: Batch, *, evaluating: bool) -> dict[str, Any]:
        own_loss = self.label_smoother is not None or self.compute_loss_func is not None
        library = self.compute_loss.__module__.partition(".")[0]
        keep_rows = (
            evaluating
            or library not in ("transformers", "trl")  # A subclass's loss may go by rows.
            or self.accelerator.mixed_precision == "fp8"  # It takes only multiples of 16 tokens.
            or self.get_cp_size() > 1  # Context parallelism cuts the rows up.
        )
        model: Any = self.model_wrapped
        if self.args.n_gpu > 1:  # An evaluation wraps it so, and leaves model_wrapped as it was.
            model = nn.DataParallel(model)
        return model_inputs(batch, model, own_loss=own_loss, keep_rows=keep_rows)

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        """The loss is divided by this, so a step with no target would make it NaN."""
        count = super()._get_num_items_in_batch(*args, **kwargs)
        return count.where(count > 0, 1) if isinstance(count, Tensor) else count

    def _check_arguments(self, pipeline: Pipeline) -> None:
        """Refuse the arguments that ask for other data than the pipeline gives."""
        args = self.args
        if args.data_seed not in (None, pipeline.seed):
            raise ValueError(
                f"data_seed is {args.data_seed}, but the order comes from the pipeline's seed, "
                f"{pipeline.seed}. Build the pipeline with seed={args.data_seed}."
            )
        if args.train_sampling_strategy != "random":
            raise ValueError(
                "The pipeline decides the order, so leave out train_sampling_strategy. For the "
                "stored order build it with shuffle=False, and to save padding use st.packed."
            )
        others = [data for data in self._evaluations() if not isinstance(data, Pipeline)]
        if not others and not self._only_pads(self.data_collator):
            raise ValueError(
                "A pipeline's batches do not go through data_collator, so what it does to them "
                "would be left undone. Leave it out, and give the pipeline stages=[...], or pass "
                "it to st.records(dataset, collate=...)."
            )

    def _check_tokenizer(self, pipeline: Pipeline) -> None:
        recorded = [entry for corpus in pipeline.rows.corpora for entry in corpus.tokenizers]
        tokenizer: Any = getattr(self.processing_class, "tokenizer", self.processing_class)
        recorded = [(where, record) for where, record in recorded if "vocabulary" in record]
        if recorded and hasattr(tokenizer, "backend_tokenizer"):
            vocabulary = describe_vocabulary(tokenizer.backend_tokenizer.to_str())
            in_use = {"name": tokenizer.name_or_path, "vocabulary": vocabulary}
            require_one_vocabulary([*recorded, ("the model's text", in_use)])

    def _only_pads(self, collator: Any) -> bool:
        kind = type(collator)
        if kind is transformers.DataCollatorForLanguageModeling:
            return not collator.mlm
        return collator is transformers.default_data_collator or kind in (
            transformers.DefaultDataCollator,
            transformers.DataCollatorWithPadding,
            transformers.DataCollatorForSeq2Seq,
        )

    def _adopt_batch_size(self, pipeline: Pipeline) -> None:
        args, size = self.args, pipeline.batch_size
        default = transformers.TrainingArguments.per_device_train_batch_size
        if args.auto_find_batch_size or args.per_device_train_batch_size not in (default, size):
            raise ValueError(
                f"The pipeline's batch_size, {size}, is the one that counts. Leave "
                "per_device_train_batch_size and auto_find_batch_size out of the arguments."
            )
        args.per_device_train_batch_size = self._train_batch_size = size
        if deepspeed := deepspeed_config(self.accelerator):
            # Its "auto" sizes were filled in from the arguments, before the pipeline was known.
            deepspeed["train_micro_batch_size_per_gpu"] = size
            deepspeed["train_batch_size"] = (
                size * args.gradient_accumulation_steps * args.world_size
            )

    def _evaluations(self) -> list[Any]:
        given: Any = self.eval_dataset
        return [] if given is None else list(given.values()) if isinstance(given, dict) else [given]

    @staticmethod
    def _refuse_unbatched(dataset: object) -> None:
        if isinstance(dataset, Rows | Corpus):
            raise TypeError(
                f"The Trainer takes a Pipeline, not {type(dataset).__name__}. Pass "
                "st.Pipeline(rows, batch_size), with rows such as st.windows(corpus, seq_len)."
            )
