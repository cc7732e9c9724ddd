"""Our `Trainer`: it takes its batches from pipelines, which follow its arguments."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.trainer_utils import get_last_checkpoint

from streamtok.batch import Batch
from streamtok.corpus import Corpus
from streamtok.corpus.vocabulary import describe_vocabulary, require_one_vocabulary
from streamtok.integrations import accelerator, cursor, probes, recipes
from streamtok.integrations.accelerator import EvaluationLoader, TrainingLoader
from streamtok.integrations.causal_lm import model_inputs
from streamtok.integrations.huggingface.evaluating import EvaluatingTrainer
from streamtok.integrations.huggingface.resuming import ResumingTrainer
from streamtok.integrations.huggingface.rows import chat_templates, rows_of
from streamtok.pipeline import Pipeline, state
from streamtok.rows import Rows, pairs

_log = logging.getLogger("streamtok")


class Trainer(ResumingTrainer, EvaluatingTrainer):
    """A `transformers.Trainer` whose datasets may be corpora, rows or pipelines.

    It builds a pipeline from its arguments, and one that is passed takes from them what it was not
    told. Each checkpoint holds its state, and resuming reads none of the batches before it.
    Evaluation and prediction take each row once, in stored order, and move no pipeline.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._built: Pipeline | None = None
        self._take_datasets()

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        self._take_datasets()  # They may have been replaced.
        if isinstance(pipeline := self.train_dataset, Pipeline):
            checkpoint = resume_from_checkpoint
            if checkpoint is True:
                checkpoint = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
            folder = Path(checkpoint) if checkpoint else None
            saved = self._saved_state(folder)
            cursor.begin_run(pipeline)
            self._check_arguments(pipeline)
            self._check_tokenizer([pipeline, *self._evaluations()])
            self._fill_in(pipeline, saved)
            for dataset in self._evaluations() if self.args.eval_strategy != "no" else []:
                self._loader_of(dataset, EvaluationLoader)  # Fail now, and not hours into the run.
            self._position(pipeline, folder, saved)
            recipes.check_max_steps(pipeline, self.args.max_steps, self._first_step)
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
        evaluating = kind is EvaluationLoader
        if not isinstance(pipeline := self._as_pipeline(dataset, evaluating=evaluating), Pipeline):
            return None
        convert = partial(self._arguments, evaluating=evaluating)
        return kind(pipeline, self.accelerator, self.model_wrapped, convert)

    def _take_datasets(self) -> None:
        training, given = self.train_dataset, self.eval_dataset
        self.train_dataset = self._as_pipeline(training, evaluating=False)
        if isinstance(self.train_dataset, Pipeline):
            self._take_template(self.train_dataset)
            if self.train_dataset is not training:
                self._built = self.train_dataset
                self._fill_in(self._built, None)
        convert = partial(self._as_pipeline, evaluating=True)
        if isinstance(given, dict):
            self.eval_dataset = {name: convert(dataset) for name, dataset in given.items()}
        else:
            self.eval_dataset = convert(given)

    def _as_pipeline(self, dataset: Any, *, evaluating: bool) -> Any:
        """Batch a corpus or rows, and return any other dataset as it is."""
        args = self.args
        if isinstance(dataset, Corpus):
            packs = getattr(args, "eval_packing", None) if evaluating else None
            packs = getattr(args, "packing", False) if packs is None else packs
            context = probes.context_length(self.model_wrapped)
            dataset = rows_of(dataset, args, context, self._pairs, packs=packs)
        if not isinstance(dataset, Rows):
            return dataset
        rank, world_size = accelerator.ranks_of(self.accelerator, self.model_wrapped)
        pipeline = Pipeline(
            dataset,
            args.eval_batch_size if evaluating else args.train_batch_size,
            shuffle=args.train_sampling_strategy != "sequential",
            evaluation=evaluating,
            last_batch="keep",
            rank=rank,
            world_size=world_size,
        )
        # "keep" suits any number of rows, but is not the user's choice.
        pipeline._given -= {"last_batch"}
        return pipeline

    def _pairs(self, corpus: Corpus, max_len: int) -> Rows:
        return pairs(corpus, max_len, overflow="truncate")

    def _fill_in(self, pipeline: Pipeline, saved: dict[str, Any] | None) -> None:
        """Settle what the pipeline was not told. A checkpoint comes first, to keep its rows."""
        args, drops = self.args, self.args.dataloader_drop_last
        offered: dict[str, Any] = {"seed": args.seed if args.data_seed is None else args.data_seed}
        if saved is not None:
            earlier = state.decode(saved)
            offered["seed"], drops = earlier.seed, earlier.timeline.paces[-1].epoch_end == "drop"
        has_epochs = args.max_steps <= 0 or not cursor.is_endless(pipeline)
        if has_epochs and "last_batch" not in pipeline._given:
            offered["last_batch"] = "drop" if drops else _way_to_keep(pipeline)
        if (taken := cursor.adopt(pipeline, **offered)) and pipeline.rank == 0:
            level = logging.INFO if pipeline is self._built else logging.WARNING
            options = ", ".join(f"{name}={value!r}" for name, value in taken.items())
            _log.log(level, "The pipeline takes %s from the trainer.", options)
        is_unending_mix = pipeline.rows.endless and not pipeline._run.repeat
        if is_unending_mix and args.max_steps <= 0 and pipeline.step == 0:
            # A mixture with no weights is then one pass an epoch.
            cursor.adopt(pipeline, given_rows=pipeline.rows.in_one_pass())
        self._agree_on_sizes(pipeline)
        cursor.adopt(pipeline, balance=self._may_balance(pipeline))

    def _may_balance(self, pipeline: Pipeline) -> bool:
        """Balancing costs requests to a bucket, and a router's loss goes by batch."""
        shards = [shard for corpus in pipeline.rows.corpora for shard in corpus.shards]
        return (
            pipeline.global_batch_size > pipeline.batch_size
            and bool(shards)
            and not any(shard.is_remote for shard in shards)
            and not pipeline._run.stages
            and not getattr(self, "aux_loss_enabled", False)
            and not probes.setting(self.model_wrapped, "output_router_logits")
            and not self._overrides_loss()
            and self._sums_over_step()
        )

    def _sums_over_step(self) -> bool:
        """Whether a row's weight in the gradient is the same in any batch of its step."""
        counts_all = self.args.average_tokens_across_devices or self.args.world_size == 1
        is_usual = self.compute_loss_func is None and self.label_smoother is None
        return bool(self.model_accepts_loss_kwargs and counts_all and is_usual)

    def _overrides_loss(self) -> bool:
        library = self.compute_loss.__module__.partition(".")[0]
        return library not in ("transformers", "trl", "streamtok")

    def _take_template(self, pipeline: Pipeline) -> None:
        """The model is saved with the tokenizer, and must be prompted as it was trained."""
        templates = chat_templates(pipeline.rows.corpora)
        processor: Any = self.processing_class
        if not templates or processor is None or processor.chat_template in templates:
            return
        if len(templates) > 1:
            raise ValueError(
                f"The data was tokenized with {len(templates)} chat templates, and the tokenizer "
                "has none of them. Set its chat_template to the one that the model is to keep."
            )
        _log.warning("The model will be saved with the chat template of its training data.")
        for holder in processor, getattr(processor, "tokenizer", processor):
            holder.chat_template = templates[0]

    def _arguments(self, batch: Batch, *, evaluating: bool) -> dict[str, Any]:
        own_loss = self.label_smoother is not None or self.compute_loss_func is not None
        keep_rows = (
            evaluating
            or self._overrides_loss()  # A subclass's loss may go by rows.
            or self.accelerator.mixed_precision == "fp8"  # It takes only multiples of 16 tokens.
            or self.get_cp_size() > 1  # Context parallelism cuts the rows up.
        )
        model: Any = self.model_wrapped
        if self.args.n_gpu > 1:  # An evaluation wraps it so, and leaves model_wrapped as it was.
            model = nn.DataParallel(model)
        return model_inputs(batch, model, own_loss=own_loss, keep_rows=keep_rows)

    def _check_arguments(self, pipeline: Pipeline) -> None:
        """Refuse the arguments that ask for other data than the pipeline gives."""
        args, is_built = self.args, pipeline is self._built
        default_size = transformers.TrainingArguments.per_device_train_batch_size
        sizes = args.train_batch_size, args.per_device_train_batch_size
        conflicts = {
            "per_device_train_batch_size": pipeline.batch_size not in sizes
            and (is_built or args.per_device_train_batch_size != default_size),
            "auto_find_batch_size": args.auto_find_batch_size,
            "split_batches": self.accelerator.split_batches and pipeline.world_size > 1,
            "data_seed": "seed" in pipeline._given and args.data_seed not in (None, pipeline.seed),
            "train_sampling_strategy": args.train_sampling_strategy != "random"
            and not (is_built and args.train_sampling_strategy == "sequential"),
            "data_collator": not self._only_pads(self.data_collator)
            and all(isinstance(dataset, Pipeline) for dataset in self._evaluations()),
        }
        for name in filter(conflicts.get, conflicts):
            raise ValueError(
                f"{name} asks for other batches than the pipeline's, of batch_size="
                f"{pipeline.batch_size} and seed={pipeline.seed}. Leave such things to st.Pipeline."
            )

    def _check_tokenizer(self, datasets: list[Any]) -> None:
        pipelines = [dataset for dataset in datasets if isinstance(dataset, Pipeline)]
        corpora = [corpus for pipeline in pipelines for corpus in pipeline.rows.corpora]
        recorded = [entry for corpus in corpora for entry in corpus.tokenizers]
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

    def _agree_on_sizes(self, pipeline: Pipeline) -> None:
        args = self.args
        size = self._train_batch_size = pipeline.batch_size
        if size != args.train_batch_size:
            args.per_device_train_batch_size = size
        accumulation = cursor.agree_on_accumulation(pipeline, args.gradient_accumulation_steps)
        args.gradient_accumulation_steps = accumulation
        if deepspeed := accelerator.deepspeed_config(self.accelerator):
            # Its "auto" sizes were filled in from the arguments, before the pipeline was known.
            deepspeed["train_micro_batch_size_per_gpu"] = size
            deepspeed["gradient_accumulation_steps"] = accumulation
            deepspeed["train_batch_size"] = size * accumulation * args.world_size

    def _evaluations(self) -> list[Any]:
        given: Any = self.eval_dataset
        return [] if given is None else list(given.values()) if isinstance(given, dict) else [given]


def _way_to_keep(pipeline: Pipeline) -> str:
    """Return the `last_batch` that trains on every row. Several processes need filler for that."""
    if pipeline.world_size == 1 or pipeline.rows.corpora:
        return "keep" if pipeline.world_size == 1 else "pad"
    labels = pipeline.peek().get("labels")
    if isinstance(labels, Tensor) and not labels.is_floating_point() and labels.ndim:
        return "pad"
    _log.warning("These records have no labels that mark filler, so a short last batch is dropped.")
    return "drop"
