"""What a record holds is stored, and what the assistant says is learnt as it will be generated."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamtok as st
from tests.cli.running import error_of, run_json
from tests.prepare.tokenizing.helpers import chat, ids_in, learnt, lines_of, texts_of
from tests.prepare.tokenizing.styles import MISTRAL, QWEN

END = "<|im_end|>\n"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
WORDS, THOUGHT = "{{ m.content }}", "{{ m.reasoning_content }}"
TOOLS = "{{ tools | tojson if tools }}"


def chatml(body=THOUGHT + WORDS + CALLS, before=TOOLS, which=""):
    return (
        f"{before}{{% for m in messages {which} %}}<|im_start|>{{{{ m.role }}}}\n{body}{END}"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls):
    return {"role": "assistant", "content": "", "tool_calls": [*calls]}


def tool(name, key):
    schema = {"type": "object", "properties": {key: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


@pytest.fixture
def store(model, out):
    def stored(records, template=None, **options):
        options |= {"tokenizer": model, "chat_template": template or chatml(), "overwrite": True}
        return st.tokenize(records, out, reference=True, **options)

    return stored


# Each part's words are also somewhere else, where they must not pass for it.
ASKED, ANSWERED = chat("s:tide", "u:tide"), chat("t:noon", "a:noon")
FULL = {
    "messages": [
        *ASKED,
        calling(call("tide", {"day": 12}), call("tide", {"day": 1})),
        ANSWERED[0],
        ANSWERED[1] | {"reasoning_content": "noon"},
    ],
    "tools": [tool("tide", "day") | {"function": {"name": "tide", "description": "Finds it."}}],
}
LOSSES = {
    "system": chatml(which="if m.role != 'system'"),
    "content": chatml(
        THOUGHT + "{{ m.content if m.content != 'noon' or m.role == 'tool' }}" + CALLS
    ),
    "reasoning": chatml(WORDS + CALLS),
    "tool_calls": chatml(
        THOUGHT + WORDS + CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
    ),
    "tool_results": chatml(which="if m.role != 'tool'"),
    "tools": chatml(before=""),
}


@pytest.mark.parametrize("part", LOSSES)
def test_a_part_that_the_template_would_lose_is_named_and_may_be_ignored(store, part):
    record = FULL if part != "content" else {"messages": chat("u:noon?", "a:noon", "u:a", "a:b")}
    if part in ("system", "tool_results"):
        record = {"messages": FULL["messages"]}
    assert store([record]).ignored == {}
    with pytest.raises(st.DataError, match=rf'record 1, has .*ignore=\["{part}"\]'):
        store([record], LOSSES[part])
    assert store([record] * 2, LOSSES[part], ignore=[part]).ignored == {part: 2}


@pytest.mark.parametrize(
    ("body", "part"),
    [
        ("{{ m.content.replace('long', '') }}", "content"),
        ("{{ m.content.split('</think>')[-1] }}", "reasoning"),
        (
            "{% set t, _, said = m.content.rpartition('</think>') %}{{ t }}"
            "{% if m.role == 'assistant' %}{% generation %}{{ said }}{% endgeneration %}"
            "{% else %}{{ said }}{% endif %}",
            "reasoning",
        ),
    ],
    ids=["cut short", "cut off", "stored but not learnt"],
)
def test_words_that_are_cut_or_not_learnt_are_lost(store, body, part):
    with pytest.raises(st.DataError, match=rf'ignore=\["{part}"\]'):
        store([{"messages": chat("u:a long one", "a:<think>Hm.</think>Yes.")}], chatml(body))


@pytest.mark.parametrize("part", ["system", "reasoning", "tool_calls", "tool_results", "tools"])
def test_a_short_part_is_not_taken_for_the_templates_own_letters(store, part):
    messages = [*chat("s:a", "u:Go."), calling(call("tide", {}), call("n", {"d": "e"}))]
    messages += [*chat("t:s"), chat("a:Done.")[0] | {"reasoning_content": "i"}]
    record = {"messages": messages, "tools": [tool("t", "m")]}
    assert store([record]).ignored == {}
    assert store([record], LOSSES[part], ignore=part).ignored == {part: 1}


def test_short_reasoning_gets_a_document_of_its_own_too(store):
    messages = chat("u:one", "a:<think>i</think>two", "u:three", "a:four")
    assert store([{"messages": messages}], QWEN).corpora[0]["num_documents"] == 2


def test_a_tool_whose_parameters_are_not_written_is_lost(store):
    record = {"messages": chat("u:one", "a:two"), "tools": [tool("tide", "port")]}
    with pytest.raises(st.DataError, match=r'ignore=\["tools"\]'):
        store([record], chatml(before="{{ tools[0].function.name if tools }}"))


def test_a_column_that_has_no_place_in_the_text_is_lost(store, model, out):
    messages = chat("s:Be brief.", "u:one", "a:two")
    records = [{"messages": messages, "system": text} for text in ("Be brief.", "", "Be long.")]
    assert store(records, ignore="system").ignored == {"system": 1}
    record = {"prompt": "one", "completion": "two", "tools": [tool("tide", "port")]}
    with pytest.raises(st.DataError, match=r'ignore=\["tools"\]'):
        st.tokenize([record], out / "plain", tokenizer=model)


@pytest.mark.parametrize("result", [{"at": "é"}, [{"text": "a", "url": "b"}], [], 12, False])
def test_a_result_that_is_not_text_is_stored_as_json(store, model, out, result):
    messages = [*chat("u:one"), calling(call("f", {})), {"role": "tool", "content": result}]
    store([{"messages": messages}])
    assert f"tool\n{json.dumps(result, ensure_ascii=False)}{END}" in texts_of(model, out)[0]


@pytest.mark.parametrize("history", [[["one", "two"]], '[["one", "two"]]'])
def test_a_history_comes_before_the_instruction(store, model, out, history):
    store([{"messages": chat("u:one", "a:two", "u:three", "a:four")}])
    expected = texts_of(model, out)
    record = {"instruction": "three", "output": "four", "history": history}
    store([record])
    assert texts_of(model, out) == expected
    with pytest.raises(st.DataError, match="history that is not text"):
        store([record | {"history": ["ab"]}])


@pytest.mark.parametrize(
    "written",
    ["m.content | trim | tojson(ensure_ascii=true)", "[m.content] | string"],
)
def test_escaping_and_trimming_lose_nothing(store, written):
    hard = ' "a"\n\tnaïve \\n \x1b 日本語 <b>&\xa0\u200b '
    messages = [
        *chat(f"u:{hard}"),
        calling(call("f", {"a": [hard, True, 1.5]})),
        *chat(f"t:{hard}"),
    ]
    template = chatml("{{ " + written + " if m.content }}" + CALLS)
    assert store([{"messages": messages}], template).ignored == {}


def test_an_answer_that_loses_all_it_says_is_not_learnt_as_empty(store, model, out):
    messages = [*chat("u:one"), calling(call("tide", {})), *chat("t:noon", "a:two")]
    store([{"messages": messages}], chatml(WORDS), ignore="tool_calls")
    assert learnt(model, out) == ["two" + END]


def test_pictures_are_a_part_that_the_command_can_ignore(llama, save, out):
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "one"}]
    records = [
        {"messages": [{"role": "user", "content": parts}, *chat("a:two")]},
        {"messages": chat("u:one", "a:two"), "images": ["a.png"]},
        {"messages": chat("u:one", "a:two"), "images": []},
    ]
    command = ("tokenize", save("a.jsonl", lines_of(records)), "-o", out, "--tokenizer", llama)
    command += ("--chat-template", MISTRAL)
    assert "--ignore images" in error_of(*command)
    assert "must be among" in error_of(*command, "--ignore", "imags", status=2)
    assert run_json(*command, "--ignore", "images,reasoning")["ignored"] == {"images": 2}
    assert len({*map(tuple, ids_in(out))}) == 1


def reasoning(number):
    said = [f"<think>\nThought {number}{turn}\n</think>\n\nSaid {turn}" for turn in "abc"]
    return chat(f"u:Q{number}", f"a:{said[0]}", "u:More", "a:Plain", "u:Last", f"a:{said[2]}")


def test_an_answer_that_would_lose_its_reasoning_gets_a_document_of_its_own(store, model, out):
    messages = reasoning(0)
    store([{"messages": messages}], QWEN)
    rendered = [model.apply_chat_template(m, chat_template=QWEN) for m in (messages[:2], messages)]
    assert ids_in(out) == [each["input_ids"] for each in rendered]
    first, last = (messages[number]["content"] + END for number in (1, 5))
    assert learnt(model, out, joined=False) == [[first], ["Plain" + END, last]]

    store([{"messages": messages}], QWEN, train_on="all")
    assert [text.count("Said a") for text in learnt(model, out)] == [1, 0]
    assert "More" in learnt(model, out)[1]
    store([{"messages": messages}], QWEN, train_on="last")
    assert learnt(model, out) == [last]
    assert store([{"messages": messages}], QWEN, ignore="reasoning").ignored == {"reasoning": 1}
    assert learnt(model, out) == [f"Said a{END}Plain{END}{last}"]


def test_the_documents_of_a_conversation_stay_on_one_side_with_its_columns(store, out):
    records = [{"id": number, "messages": reasoning(number)} for number in range(40)]
    store(records, QWEN, keep="id", val_fraction=0.3, shard_tokens=2000)
    train, val = (st.open_corpus(out, split=name).column("id") for name in ("train", "val"))
    assert sorted([*train, *val]) == sorted([*range(40)] * 2)
    assert not {*train} & {*val}


def test_a_pair_cannot_be_split_so_lost_reasoning_is_an_error(store):
    record = {"chosen": reasoning(0), "rejected": chat("u:Q0", "a:No")}
    with pytest.raises(st.DataError, match=r'ignore=\["reasoning"\]'):
        store([record], QWEN)


def test_the_next_speakers_token_ends_an_answer_that_has_no_end(store, model, out):
    template = (
        "{% for m in messages %}"
        "{{ {'user': '<start_of_turn>', 'tool': '[CALLS]'}.get(m.role, '<|im_start|>') }}"
        f"{WORDS}{CALLS}{{% endfor %}}{{{{ '<|im_start|>' if add_generation_prompt }}}}"
    )
    asking = [*chat("u:one"), calling(call("f", {}))]
    chats = [chat("u:one", "a:two", "u:three", "a:four"), asking, asking + chat("t:x", "a:y")]
    store([{"messages": messages} for messages in chats], template)
    called = '{"name": "f", "arguments": {}}[CALLS]'
    expected = ["two<start_of_turn>four<start_of_turn>", called, called + "y<start_of_turn>"]
    assert learnt(model, out) == expected


def test_an_earlier_answer_whose_end_would_not_stop_generation_gets_a_document(store, model, out):
    end = "{{ '</s>' if loop.last and m.role == 'assistant' else '<|eom_id|>' }}"
    records = [{"messages": chat("u:one", "a:two", "u:three", "a:four")}]
    store(records, chatml(WORDS).replace(END, end))
    assert learnt(model, out) == ["two<|eom_id|>four</s>"]
    thought = "{{ m.thinking + '<|eom_id|>' if m.thinking }}"
    store(records, chatml(thought + WORDS).replace(END, end))
    assert learnt(model, out) == ["two</s>", "four</s>"]


@pytest.mark.parametrize("end", ["<|done|>\n", "\n\n", "<|done|>{{ '</s>' if loop.last }}"])
def test_an_end_of_turn_that_is_not_one_token_stops_the_job(store, end):
    template = chatml().replace(END, end).replace("<|im_start|>", "### ")
    with pytest.raises(st.DataError, match="not one token"):
        store([{"messages": chat("u:one", "a:two")}], template, skip_bad=True)


def test_a_heading_is_not_learnt_without_a_generation_prompt_or_a_question(store, model, out):
    for template in (chatml(), chatml().replace("add_generation_prompt", "false")):
        store([{"messages": chat("a:one", "u:two", "a:three")}], template)
        assert learnt(model, out) == [f"one{END}three{END}"]


def test_calls_and_tools_are_the_same_however_they_were_saved(store, model, out, tmp_path):
    def record(name, key, saved_call=call, saved_tool=tool):
        messages = [*chat("u:Go."), calling(saved_call(name, {key: [1, 2]}))]
        return {"messages": messages, "tools": [saved_tool(name, key)]}

    both = [("tide", "port"), ("bake", "loaf")]
    records = [record(*each) for each in both]
    model.chat_template = chatml()
    expected = [model.apply_chat_template(r["messages"], r["tools"])["input_ids"] for r in records]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    legacy = {"role": "assistant", "content": None, "function_call": None}
    for source in [
        tmp_path / "a.parquet",
        pq.read_table(tmp_path / "a.parquet").to_pandas().to_dict("records"),
        [record(*each, lambda name, given: call(name, json.dumps(given))) for each in both],
        [record(*each, lambda *given: call(*given)["function"]) for each in both],
        [record(*each, saved_tool=lambda *given: tool(*given)["function"]) for each in both],
        [{name: json.dumps(value) for name, value in each.items()} for each in records],
        [{name: tuple(value) for name, value in each.items()} for each in records],
        [
            {
                "messages": [
                    *chat("u:Go."),
                    legacy | {"function_call": call(name, {key: np.arange(1, 3)})["function"]},
                ],
                "functions": [tool(name, key)["function"]],
            }
            for name, key in both
        ],
    ]:
        store(source)
        assert ids_in(out) == expected


@pytest.mark.parametrize("written", ["c.function.arguments", "'' + c.function.arguments"])
@pytest.mark.parametrize("saved", [dict, json.dumps])
def test_a_template_that_takes_arguments_as_text_gets_json(store, model, out, written, saved):
    template = chatml(
        WORDS + CALLS.replace("c.function | tojson", f"c.function.name }}}}{{{{ {written}")
    )
    store([{"messages": [*chat("u:Go."), calling(call("f", saved({"a": "é"})))]}], template)
    assert learnt(model, out) == ['f{"a": "é"}' + END]


def test_typed_parts_and_every_name_of_reasoning_are_read(store, model, out):
    answers = [{"content": "two", name: "Hm."} for name in ("thinking", "reasoning")]
    answers += [
        {"content": [{"type": "reasoning", key: "Hm."}, {"type": "text", key: "two"}]}
        for key in ("text", "value")
    ]
    store([{"messages": [*chat("u:one"), {"role": "assistant"} | each]} for each in answers])
    assert learnt(model, out) == ["Hm.two" + END] * 4


def test_enable_thinking_reaches_the_template(store, model, out):
    records = [
        {"messages": chat("u:a", "a:b"), "enable_thinking": x} for x in (False, "True", None)
    ]
    store(records, chatml(before="{{ enable_thinking | default('unset') }}"))
    assert [text.partition("<")[0] for text in texts_of(model, out)] == ["False", "True", "unset"]


def test_pairs_are_read_as_openai_and_llama_factory_write_them(store, model, out):
    def typed(messages):
        return [m | {"content": [{"type": "text", "value": m["content"]}]} for m in messages]

    asked, good, bad = chat("u:one"), chat("a:good"), chat("a:bad")
    records = [
        {"input": {"messages": asked}, "preferred_output": good, "non_preferred_output": bad},
        {"chosen_messages": typed(asked + good), "rejected_messages": typed(asked + bad)},
    ]
    assert store(records).kind == "pairs"
    assert learnt(model, out, st.pairs) == ["good" + END, "bad" + END] * 2
    assert all("one" in text for text in texts_of(model, out))


FLAGS = [{name: 0} for name in ("weight", "loss_weight", "loss_mask", "loss")]
FLAGS += [{name: False} for name in ("train", "training", "trainable")] + [{"masked": True}]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_an_answer_that_is_flagged_or_empty_is_stored_but_not_learnt(store, model, out, train_on):
    asked, bad, again, good = chat("u:one", "a:bad", "u:again", "a:good")
    marks = [*FLAGS, {"content": " "}, {"content": None}, {"content": "<think></think>"}]
    store(
        [{"messages": [asked, bad | m, again, good | {"weight": 1}]} for m in marks],
        train_on=train_on,
    )
    assert all("bad" in text for text in texts_of(model, out)[: len(FLAGS)])
    for text in learnt(model, out):
        assert "bad" not in text
        assert text.count(END) == (1 if train_on == "assistant" else 3)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ({"weight": 0.5}, "weight is 0.5"),
        ({"loss_weight": 2}, "must be 0 or 1"),
        ({"tool_calls": [call("f", '{"a": ')]}, "where JSON should be"),
        ({"tool_calls": [call("f", {"a": b"1"})]}, "JSON cannot hold"),
        ({"tool_calls": [{"arguments": {}}]}, "without the name"),
    ],
)
def test_an_answer_that_cannot_be_read_is_refused(store, answer, reason):
    with pytest.raises(st.DataError, match=f"record 1, .*{reason}"):
        store([{"messages": [*chat("u:one"), chat("a:two")[0] | answer]}])


def test_an_answer_in_a_column_beside_the_messages_is_not_lost(store, out):
    asked = chat("u:one", "a:two", "u:three")
    with pytest.raises(st.DataError, match=r"record 1, .*Rename messages to prompt"):
        store([{"messages": asked, "completion": "four"}])
    store([{"prompt": asked, "completion": "four"}])
    renamed = st.open_corpus(out)
    renamed = renamed.read(0, len(renamed)).tolist()
    store([{"messages": [*asked, *chat("a:four")], "completion": "four"}])
    assert st.open_corpus(out).read(0, len(renamed)).tolist() == renamed
    store([{"messages": asked, "completion": "four"}], field="messages")
    assert len(st.open_corpus(out)) < len(renamed)


def test_bad_conversations_and_equal_pairs_are_left_out(store):
    records = [{"messages": chat("u:a", "a:b"), "label": label} for label in (True, np.False_)]
    assert store(records).left_out == {"labelled as undesirable": 1}
    sides = [("a", "b"), ("a", "a"), ("a", "a\n"), (chat("u:q", "a:a"),) * 2]
    records = [{"prompt": "q", "chosen": one, "rejected": other} for one, other in sides]
    assert store(records, chatml("{{ m.content | trim }}")).left_out == {"with equal sides": 3}


def test_a_pair_that_is_equal_once_cut_is_in_no_row(out):
    sides = [("a same 1", "a same 22"), ("b1 and more", "b2 and more"), ("c", "d")]
    records = [{"prompt": "Q", "chosen": one, "rejected": other} for one, other in sides]
    st.tokenize(records, out, tokenizer="bytes")
    corpus = st.open_corpus(out)
    rows = st.pairs(corpus, 7, overflow="truncate")
    assert (len(rows), rows.counts.dropped, rows.counts.truncated) == (2, 2, 2)
    assert len(st.pairs(corpus, 8, overflow="truncate")) == 3


def test_the_corpus_records_its_template_given_as_text_or_a_file(model, save, out):
    records, template = [{"messages": chat("u:one", "a:two")}], chatml()
    for name, given in {
        "own": None,
        "text": template,
        "file": save("t", template.encode()),
    }.items():
        st.tokenize(records, out / name, tokenizer=model, chat_template=given)
        (shard,) = st.open_corpus(out / name).shards
        assert shard.tokenizer["chat_template"] == (template if given else model.chat_template)
    with pytest.raises(ValueError, match="Jinja"):
        st.tokenize(records, out / "typo", tokenizer=model, chat_template="chat.jinj")

    st.write(out / "copy", st.open_corpus([out / "own", out / "text"]), dtype="uint16")
    (shard,) = st.open_corpus(out / "copy").shards
    assert shard.tokenizer["vocab_size"] == len(model)
    assert "chat_template" not in shard.tokenizer
