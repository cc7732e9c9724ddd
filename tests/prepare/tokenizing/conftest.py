import functools
import os
import subprocess
import sys

import pytest
import tokenizers
from huggingface_hub.constants import HF_HUB_CACHE

from tests.prepare.tokenizing.helpers import prose
from tests.prepare.tokenizing.styles import GEMMA, SPECIAL_TOKENS

USERS_ENVIRONMENT = dict(os.environ)  # From before the tests are cut off from other hosts.
DOWNLOAD = """
import sys
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from transformers import AutoTokenizer

try:
    hf_hub_download(sys.argv[1], "tokenizer.json")
except LocalEntryNotFoundError as error:
    if isinstance(error.__cause__, HfHubHTTPError):  # The Hub was reached, and refused.
        raise
    sys.exit(5)
AutoTokenizer.from_pretrained(sys.argv[1])
"""


@pytest.fixture
def save(tmp_path):
    def saved(name, data):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return saved


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def auto():
    """Load a public tokenizer. Only the process that downloads it may reach the Hub."""

    @functools.cache
    def load(name):
        from transformers import AutoTokenizer

        download = subprocess.run([sys.executable, "-c", DOWNLOAD, name], env=USERS_ENVIRONMENT)
        if download.returncode == 5:
            pytest.skip("the Hugging Face Hub cannot be reached")
        download.check_returncode()
        return AutoTokenizer.from_pretrained(name, cache_dir=HF_HUB_CACHE, local_files_only=True)

    return load


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A folder with a tokenizer like Llama 2's: BOS, a space before the text, and byte fallback."""
    import json

    from transformers import LlamaTokenizer

    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=first, show_progress=False
    )
    learner.train_from_iterator([prose(300).replace("\n", " ")], trainer)
    model = json.loads(learner.to_str())["model"]
    folder = tmp_path_factory.mktemp("llama")
    merges = [*map(tuple, model["merges"])]
    LlamaTokenizer(vocab=model["vocab"], merges=merges, add_bos_token=True).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def models(llama):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([prose(300)], 300, 1, False, ["<s>", "</s>"])
    by_bytes = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        bos_token="<s>",
        eos_token="</s>",
    )
    both = {"bytes": by_bytes, "pieces": AutoTokenizer.from_pretrained(llama)}
    for model in both.values():
        model.add_tokens(SPECIAL_TOKENS, special_tokens=True)
        model.add_tokens(["<think>", "</think>"])
    return both


@pytest.fixture
def model(models):
    models["bytes"].chat_template = GEMMA
    return models["bytes"]
