"""The compiled core against the same job done plainly in NumPy, and its checks of bounds."""

import google_crc32c
import numpy as np
import pytest

from streamtok.core import NO_ID, Block, Problem, Samples, Values, assemble, span_checksums, type_of

DTYPES = [np.dtype(f"{kind}{size}") for kind in "ui" for size in (1, 2, 4, 8)]
NO_RULE = np.array([[0, NO_ID, NO_ID, 0, 0]])


def in_samples(random, tokens):
    """Store tokens in short samples with bytes between them, so that they are not aligned."""
    cuts = np.sort(random.integers(0, len(tokens) + 1, 6))
    data, offsets = bytearray(), []
    for sample in np.split(tokens, cuts):
        data += bytes(int(random.integers(0, 4))) + sample.nbytes.to_bytes(4, "little")
        offsets.append(len(data))
        data += sample.tobytes()
    edges = np.r_[0, cuts, len(tokens)]
    return bytes(data), Samples(np.array(offsets) + 70, edges + 9, 70, 9, size_at=4)


def with_sums(random, data, skip):
    span = int(random.integers(1, 200))
    return Values(data, skip, span_checksums(data, span), span) if span % 2 else Values(data, skip)


def random_block(random):
    """Return a block, and for each token its id, its mask, and whether an index starts it."""
    dtype, count = DTYPES[random.integers(8)], int(random.integers(1, 400))
    largest = random.choice([4, 100, np.iinfo(dtype).max >> (dtype.itemsize == 8)])
    tokens = random.integers(-3 * (dtype.kind == "i"), largest, count, endpoint=True).astype(dtype)
    mask = random.integers(0, 3, count).astype(np.uint8) if random.random() < 0.5 else None
    starts = np.sort(random.integers(0, count, count // 20)) if random.random() < 0.5 else None
    skip, samples = int(random.integers(0, 5)), None
    data = bytes(skip) + tokens.tobytes()
    if random.random() < 0.3:
        skip, (data, samples) = 0, in_samples(random, tokens)
    stored_mask = None if mask is None else with_sums(random, bytes(3) + mask.tobytes(), 3)
    block = Block(
        type_of(dtype), count, with_sums(random, data, skip), stored_mask, starts, samples
    )
    opens = np.full(count, -1) if starts is None else np.isin(np.arange(count), starts)
    return block, np.array(
        [tokens.astype(np.int64), np.ones(count) if mask is None else mask, opens], np.int64
    )


def reference_line(spans, rule, width):
    finds, eos, bos, pad, _ = rule
    line = np.zeros((5, width), np.int64)
    line[:2], column, segment = pad, 0, 0
    for tokens, mask, opens in spans:
        by_ids = (tokens[:-1] == eos) | (tokens[1:] == bos) | (opens[:-1] >= 0)
        crosses = np.where(opens[1:] >= 0, opens[1:] == 1, by_ids) & bool(finds)
        counts = (mask[1:] != 0) & (~crosses | (tokens[1:] == bos))
        filled = slice(column, column := column + len(crosses))
        begins = np.r_[True, crosses][:-1]
        columns = np.arange(len(begins))
        positions = columns - np.maximum.accumulate(columns * begins)
        line[:, filled] = tokens[:-1], tokens[1:], counts, segment + np.cumsum(begins), positions
        segment += begins.sum()
    return line


def random_lines(random, contents, rules, most_spans):
    runs, edges, lines = [], [0], []
    for _ in range(random.integers(0, 6)):
        rule, spans = random.integers(len(rules)), []
        for _ in range(random.integers(1, most_spans + 1)):
            parts = []
            for nth in range(random.integers(1, 4)):
                block = random.integers(len(contents))
                start = random.integers(contents[block].shape[1])
                parts.append(contents[block][:, start : start + random.choice([1, 2, 9, 400])])
                runs.append([block, start, parts[-1].shape[1], rule, nth > 0])
            spans.append(np.hstack(parts))
        edges.append(len(runs))
        lines.append((spans, rules[rule]))
    return np.array(runs, np.int64).reshape(-1, 5), np.array(edges), lines


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("form", ["wide", "narrow", "tokens"])
def test_any_lines_equal_the_reference(form, plain):
    for seed in range(250):
        random = np.random.default_rng(seed)
        blocks, contents = zip(*(random_block(random) for _ in range(3)), strict=True)
        rules = np.array(
            [
                [random.random() < 0.7, *random.choice([NO_ID, 1, 2, 70_000], 2), 7 + nth, 0]
                for nth in range(2)
            ]
        )
        runs, edges, lines = random_lines(random, contents, rules, 1 if form == "tokens" else 4)
        filled = [sum(span.shape[1] - 1 for span in spans) for spans, _ in lines]
        width, fillers = max([1, *filled]) + int(random.integers(3)), int(random.integers(3))
        expected = [reference_line(*line, width) for line in lines]
        expected += [reference_line([], [0, 0, 0, 99, 0], width)] * fillers
        expected = np.array(expected, np.int64).reshape(-1, 5, width).transpose(1, 0, 2)

        sizes = [8, 8, 1, 4, 8] if form == "wide" else random.choice([1, 2, 4, 8], 5)
        dtypes = ["u1" if nth == 2 else f"i{size}" for nth, size in enumerate(sizes)]
        outputs = [np.full(expected.shape[1:], 77, dtype) for dtype in dtypes]
        if form == "tokens":
            outputs[:2] = np.full((len(lines) + fillers, width + 1), 77, dtypes[0]), None
        batch = (0, len(lines), len(lines) + fillers, width, *outputs)
        assert assemble(list(blocks), runs, edges, rules, 99, (batch,), plain) is None

        if form == "tokens":
            for row, (spans, rule) in zip(outputs[0], lines, strict=False):
                whole = np.r_[spans[0][0], [rule[3]] * width][: width + 1]
                assert row.tolist() == whole.astype(row.dtype).tolist(), seed
            assert (outputs[0][len(lines) :] == 99).all()
            outputs, expected = outputs[2:], expected[2:]
        for output, wanted in zip(outputs, expected, strict=True):
            assert np.array_equal(output, wanted.astype(output.dtype)), seed


def one_line(block, count, rules=NO_RULE, plain=False, *, offset=0):
    out = np.zeros((2, count - 1), np.int64)
    batch = (0, 1, 1, count - 1, *out, None, None, None)
    runs = np.array([[0, offset, count, 0, 0]])
    return assemble([block], runs, np.array([0, 1]), rules, 0, (batch,), plain)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_first_id_outside_the_vocabulary_is_found_wherever_it_is(dtype, plain):
    for at in range(150):
        tokens = np.full(150, 99, dtype)
        tokens[at:] = bad = -1 if dtype.kind == "i" and at % 2 else 100
        block = Block(type_of(dtype), 150, Values(tokens), None, None, None)
        rules = np.array([[0, NO_ID, NO_ID, 0, 100 if bad == 100 else 1 << 40]])
        assert one_line(block, 150, rules, plain) == (Problem.BAD_ID, 0, at, bad)
        assert at < 2 or one_line(block, at, rules, plain) is None


@pytest.mark.parametrize("plain", [False, True])
def test_checksums_are_crc32c(plain):
    data = np.random.default_rng(0).bytes(20_000)
    for span in (1, 7, 64, 333, 4096, 9001, 30_000):
        sums = np.frombuffer(span_checksums(data, span, plain), "<u4").tolist()
        assert sums == [
            google_crc32c.value(data[at : at + span]) for at in range(0, len(data), span)
        ]


@pytest.mark.parametrize("problem", [Problem.BAD_TOKEN_SUM, Problem.BAD_MASK_SUM])
def test_a_flipped_bit_fails_the_runs_in_its_span_and_no_others(problem):
    for at in range(100):
        tokens, mask = np.zeros((2, 100), np.uint8)
        values = [Values(array, 0, span_checksums(array, 16), 16) for array in (tokens, mask)]
        (tokens if problem == Problem.BAD_TOKEN_SUM else mask)[at] ^= 4
        fault = one_line(Block(1, 100, *values, None, None), 20, offset=40)
        assert fault == ((problem, 0, 40 if at < 48 else 48, 0) if 32 <= at < 64 else None)


def test_a_batch_may_be_written_in_parts():
    block = Block(1, 9, Values(np.arange(9, dtype=np.uint8)), None, None, None)
    tokens = np.full((4, 3), -1)
    for first, offsets in (0, [0, 2]), (-2, [4]):
        runs = np.array([[0, offset, 3, 0, 0] for offset in offsets])
        batch = (first, first + 3, 4, 2, tokens, None, None, None, None)
        assemble([block], runs, np.arange(len(runs) + 1), NO_RULE, 50, (batch,))
        assert first < 0 or (tokens[2:] == -1).all()
    assert tokens.tolist() == [[0, 1, 2], [2, 3, 4], [4, 5, 6], [50, 50, 50]]


def valid_call():
    return {
        "blocks": [Block(2, 5, Values(np.arange(5, dtype=np.uint16)), None, None, None)],
        "runs": np.array([[0, 0, 5, 0, 0]]),
        "edges": np.array([0, 1]),
        "shape": (0, 1, 1, 4),
        "inputs": np.zeros(4, np.int64),
        "loss_mask": np.zeros(4, np.bool_),
    }


def call(blocks, runs, edges, shape, inputs, loss_mask):
    batch = (*shape, inputs, np.zeros(4, np.int64), loss_mask, None, None)
    return assemble(blocks, runs, edges, NO_RULE, 0, (batch,))


@pytest.mark.parametrize(
    "change",
    [
        *({"runs": np.array([run])} for run in [
            [1, 0, 5, 0, 0], [-1, 0, 5, 0, 0], [0, 1, 5, 0, 0], [0, -1, 5, 0, 0], [0, 0, 0, 0, 0],
            [0, 2**63 - 1, 2, 0, 0], [0, 0, 5, 1, 0], [0, 0, 5, -1, 0], [0, 0, 4, 0, 1], [0, 0, 5],
        ]),
        {"runs": np.array([[0, 0, 5, 0, 0]], np.float64)},
        {"runs": np.array([[0, 0, 5, 0, 0], [0, 0, 1, 0, 1]]), "edges": np.array([0, 2])},
        *({"edges": np.array(edges, np.int64)} for edges in ([0, 2], [-1, 1], [1, 0], [])),
        *({"shape": shape} for shape in [(0, 1, 2, 4), (0, 2, 1, 4), (1, 0, 1, 4), (0, 1, 1, 0)]),
        {"blocks": [None]},
        {"inputs": np.zeros(3, np.int64)},
        {"inputs": np.zeros(8, np.int64)[::2]},
        {"inputs": np.frombuffer(bytearray(33), np.int64, 4, 1)},
        {"inputs": np.frombuffer(bytes(32), np.int64)},
        {"inputs": None},
        {"loss_mask": np.zeros(4, np.int16)},
    ],
)  # fmt: skip
def test_anything_out_of_bounds_is_refused(change):
    assert call(**valid_call()) is None
    with pytest.raises((ValueError, IndexError)):
        call(**valid_call() | change)


@pytest.mark.parametrize(
    "arguments",
    [
        (3, 4, Values(bytes(12)), None, None, None),
        (2, 0, Values(bytes(8)), None, None, None),
        (2, 5, Values(bytes(8)), None, None, None),
        (2, 4, Values(bytes(8), 1), None, None, None),
        (2, 4, Values(bytes(8), -1), None, None, None),
        (2, 4, Values(bytes(8), 0, bytes(4), 4), None, None, None),
        (2, 4, Values(bytes(8), 0, bytes(4), 0), None, None, None),
        (2, 4, Values(bytes(8)), Values(bytes(3)), None, None),
        (2, 4, Values(bytes(8)), None, np.zeros(2, np.int32), None),
        (2, 4, Values(bytes(8)), None, None, Samples(np.array([0]), np.array([0]), 0, 0)),
    ],
)
def test_a_block_that_does_not_fit_its_buffers_is_refused(arguments):
    with pytest.raises(ValueError):
        Block(*arguments)


def test_no_table_of_samples_or_starts_leads_outside_the_block():
    random, outcomes = np.random.default_rng(0), set()
    numbers = [-(2**63), -5, 0, 0, 3, 4, 8, 20, 40, 2**57, 2**63 - 1]
    for _ in range(5000):
        offsets, edges, starts = (np.sort(random.choice(numbers, size)) for size in (3, 4, 5))
        samples = Samples(offsets, edges, *random.choice([0, 4], 3).tolist(), True, 2)
        block = Block(2, 8, Values(bytes(40)), None, random.permutation(starts), samples)
        try:
            fault = one_line(block, 8, np.array([[1, 0, 0, 0, 0]]))
            outcomes.add(fault and fault[0])
        except ValueError:
            outcomes.add("refused")
    assert outcomes == {None, Problem.BAD_SAMPLE, "refused"}
