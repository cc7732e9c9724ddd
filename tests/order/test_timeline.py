"""The timeline against a walk over every position, one step at a time."""

from hypothesis import given, settings
from hypothesis.strategies import integers, lists, sampled_from, tuples

from streamtok.order import NO_POSITION, Pace, Ranks, Timeline

ENDS = sampled_from(["cross", "drop", "keep"])
STEP_RANGES = lists(tuples(integers(0, 25), integers(1, 9)), max_size=4).map(
    lambda pairs: [range(start, start + count) for start, count in pairs]
)


def steps_of(timeline, first, count):
    """Return `count` steps, as a dict from number to positions."""
    steps = {}
    while len(steps) < count:
        step_rows = timeline.pace_of(timeline.next_step(first))[0].step_rows
        numbers, positions = timeline.share(first, 7, Ranks(0, 1), lanes=0, batch_size=step_rows)
        for number, of_step in zip(numbers.tolist(), positions.tolist(), strict=True):
            steps[number] = [position for position in of_step if position != NO_POSITION]
            assert timeline.position(number) == of_step[0]
        first = max(steps) + 1
    return dict(list(steps.items())[:count])


def walk(num_rows, position, step_rows, epoch_end, left_out, count):
    steps, current = [], []
    while len(steps) < count:
        if position not in left_out:
            current.append(position)
        position += 1
        at_end = position % num_rows == 0 and epoch_end != "cross"
        if len(current) == step_rows or (at_end and current and epoch_end == "keep"):
            steps.append(current)
        if len(current) == step_rows or at_end:
            current = []
    return steps


@settings(max_examples=60)
@given(num_rows=integers(6, 30), step_rows=integers(1, 6), end=ENDS, ranges=STEP_RANGES)
def test_skipping_leaves_out_those_steps_and_changes_no_other(num_rows, step_rows, end, ranges):
    timeline = Timeline(num_rows, (Pace(0, 0, step_rows, end),))
    plain = dict(enumerate(walk(num_rows, 0, step_rows, end, (), 80)))
    assert steps_of(timeline, 0, 80) == plain
    kept = [(step, held) for step, held in plain.items() if not any(step in r for r in ranges)]
    assert list(steps_of(timeline.skipping(ranges), 0, 40).items()) == kept[:40]


@settings(max_examples=150)
@given(
    num_rows=integers(6, 30),
    sizes=tuples(integers(1, 6), integers(1, 6)),
    ends=tuples(ENDS, ENDS),
    ranges=STEP_RANGES,
    later_ranges=STEP_RANGES,
    at=integers(0, 12),
)
def test_a_resize_keeps_the_past_and_the_skipped_rows(
    num_rows, sizes, ends, ranges, later_ranges, at
):
    before = Timeline(num_rows, (Pace(0, 0, sizes[0], ends[0]),)).skipping(ranges)
    after = before.resized(at, sizes[1], ends[1])
    left_out = {position for start, stop in before.skips for position in range(start, stop)}
    past = {step: held for step, held in steps_of(before, 0, 13).items() if step < at}
    future = walk(num_rows, before.position(at), sizes[1], ends[1], left_out, 60)

    steps = steps_of(after, 0, len(past) + 60)

    assert list(steps.items())[: len(past)] == list(past.items())
    if (sizes[0], ends[0]) != (sizes[1], ends[1]):
        assert list(steps.values())[len(past) :] == future
    kept = [
        (step, held) for step, held in steps.items() if not any(step in r for r in later_ranges)
    ]
    assert list(steps_of(after.skipping(later_ranges), 0, 20).items()) == kept[:20]


def test_a_size_at_which_nothing_was_delivered_leaves_no_trace():
    timeline = Timeline(10, (Pace(0, 0, 2, "drop"),))
    assert timeline.resized(4, 7, "drop").position(4) == 10
    assert timeline.resized(4, 7, "drop").resized(4, 2, "drop") == timeline


def test_a_long_skip_is_crossed_without_walking_it():
    timeline = Timeline(10, (Pace(0, 0, 3, "drop"),)).skipping([range(1, 3 * 10**12)])
    assert (timeline.next_step(1), timeline.position(1)) == (3 * 10**12, 10**13)
