"""Every template that TRL ships stores a conversation rightly, or refuses it and names why."""

import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers

import streamtok as st
from tests.prepare.tokenizing.helpers import chat, learnt, texts_of

TRL = find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []
TAG = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]")


def call(id, port):
    function = {"name": "tide", "arguments": {"port": port}}
    return {"id": id, "type": "function", "function": function}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "name": "tide", "content": text}


SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TOOL = {"name": "tide", "description": "GivenTool", "parameters": SCHEMA}
TURNS = chat("u:GivenOne", "a:SaidOne", "u:GivenTwo", "a:SaidTwo")
CALLS = [call("aaaaaaaa1", "SaidOban"), call("aaaaaaaa2", "SaidWick")]
RECORDS = {
    "system": {"messages": chat("s:GivenSystem") + TURNS},
    "reasoning": {
        "messages": [
            turn | {"reasoning_content": f"SaidThought{number}"} if number % 2 else turn
            for number, turn in enumerate(TURNS)
        ]
    },
    "calls": {
        "messages": [
            TURNS[0],
            {"role": "assistant", "content": None, "tool_calls": CALLS},
            result("aaaaaaaa1", "GivenNoon"),
            result("aaaaaaaa2", "GivenDusk"),
            *TURNS[1:],
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
}
NAMED = r"ignore=\[.*?\]|refused by the chat template \(.|leaves out the words of messages"
MUST_BE_RIGHT = {
    "system": ["llama3_1", "gemma3", "mistral", "phi3", "cohere2", "gptoss", "smollm2_training"],
    "reasoning": ["qwen3", "qwen3_5_think", "qwen3_training", "gptoss", "glm4moe", "laguna"],
    "calls": ["qwen2_5", "qwen3", "qwen3_coder", "glm4moe", "gemma4", "olmo3_instruct"],
}


def tokenizer_for(template):
    """Bytes, and a special token for each tag that the template writes."""
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([], 256, 1, False, ["<s>", "</s>"])
    model = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
    )
    model.add_tokens(sorted({*TAG.findall(template)}), special_tokens=True)
    return model


def check(model, record, folder):
    """What starts with Said is learnt once, and what starts with Given is stored and not learnt."""
    texts, taught = texts_of(model, folder), learnt(model, folder, joined=False)
    stretches = [stretch for document in taught for stretch in document]
    said = re.findall(r"Said\w+", "".join(stretches))
    assert sorted(said) == sorted(re.findall(r"Said\w+", str(record)))
    assert {*re.findall(r"Given\w+", str(record))} <= {*re.findall(r"Given[A-Z][a-z]+", texts[-1])}
    assert not any("Given" in stretch for stretch in stretches)
    assert all(document[-1].rstrip().endswith((*model.get_added_vocab(),)) for document in taught)


@pytest.mark.slow
@pytest.mark.parametrize("kind", RECORDS)
def test_each_of_trls_templates_is_right_or_refused_by_name(kind, tmp_path):
    if not TEMPLATES:
        pytest.skip("TRL is not installed")
    right, reasons, unnamed = [], Counter(), {}
    for path in TEMPLATES:
        model, folder = tokenizer_for(path.read_text()), tmp_path / path.stem
        try:
            st.tokenize([RECORDS[kind]], folder, tokenizer=model, reference=True)
        except st.DataError as error:
            reason = re.search(NAMED, str(error))
            reasons[reason and reason[0].partition(" (")[0]] += 1
            if not reason:
                unnamed[path.stem] = str(error)
            continue
        check(model, RECORDS[kind], folder)
        right.append(path.stem)
    print(f"{kind}: {len(right)} of {len(TEMPLATES)} right. Refused: {dict(reasons)}")
    assert not unnamed
    assert {*MUST_BE_RIGHT[kind]} & {path.stem for path in TEMPLATES} <= {*right}
