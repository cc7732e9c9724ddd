import asyncio
import gc
import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamtok as st
from tests.support.counting import counting_rows, pipeline, row_numbers, take, write_shards
from tests.support.resources import held, holds_no_more_than, wait_until

NUM_ROWS = 1000
EPOCH = take(pipeline(counting_rows(NUM_ROWS), 4))


@pytest.fixture
def lets_go():
    """Checks that threads and descriptors go with no help from the garbage collector."""
    before = held()
    gc.disable()
    yield lambda: wait_until(lambda: holds_no_more_than(before))
    gc.enable()


def stalled_until(event):
    async def stage(batch):
        while not event.is_set():
            await asyncio.sleep(0.002)
        return batch

    return stage


@pytest.mark.asyncio
async def test_async_for_and_for_in_a_running_loop_give_the_same_batches(rows):
    async with pipeline(rows, 4) as loader:
        assert [row_numbers(batch) async for batch in loader] == EPOCH
    assert take(pipeline(counting_rows(1000), 4)) == EPOCH


def test_break_and_exceptions_let_go(tmp_path, lets_go):
    write_shards(tmp_path, np.arange(100_001, dtype=np.uint32), [500])
    loader = pipeline(st.windows(st.open_corpus(tmp_path, dtype="uint32"), 4), 4, repeat=True)
    for _ in range(20):
        for _batch in loader:
            break
    lets_go()
    with pytest.raises(ZeroDivisionError) as kept:
        for _batch in loader:
            raise ZeroDivisionError
    lets_go()
    assert kept.traceback and loader.step == 21


def test_close_and_the_end_of_an_epoch_leave_nothing_at_once(rows):
    before = held()
    with pipeline(rows, 4) as loader:
        batches = iter(loader)
        next(batches)
    assert holds_no_more_than(before)
    assert list(batches) == []
    assert len(list(loader)) == 249
    assert holds_no_more_than(before)


def test_cancelling_a_stalled_loop_lets_go(rows, lets_go):
    loader = pipeline(rows, 4, stages=[stalled_until(threading.Event())])

    async def train():
        async for _ in loader:
            pass

    async def cancel():
        task = asyncio.create_task(train())
        await asyncio.wait([task], timeout=0.05)
        task.cancel()
        await asyncio.wait([task])
        return task

    task = asyncio.run(cancel())
    lets_go()
    assert task.cancelled() and loader.step == 0


def test_close_from_another_thread_ends_a_stalled_loop(rows):
    loader = pipeline(rows, 4, stages=[stalled_until(threading.Event())])
    closer = threading.Thread(
        target=lambda: (wait_until(lambda: loader.stats().wait_s), loader.close())
    )
    closer.start()
    assert list(loader) == []
    closer.join()


@pytest.mark.asyncio
async def test_a_timed_out_anext_loses_nothing(rows):
    go = threading.Event()
    batches = aiter(pipeline(rows, 4, stages=[stalled_until(go)]))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(batches), 0.01)
    go.set()
    seen, patience_s = [], 1e-6
    while len(seen) < len(EPOCH):
        try:
            async with asyncio.timeout(patience_s):
                seen.append(row_numbers(await anext(batches)))
            patience_s = 1e-6
        except TimeoutError:
            patience_s *= 2
    assert seen == EPOCH


def test_two_iterators_at_once_are_an_error_that_harms_neither(rows):
    loader = pipeline(rows, 4)
    first = iter(loader)
    assert take(first, 1) == EPOCH[:1]
    with pytest.raises(st.UsageError, match="Two iterators"):
        next(iter(loader))
    assert take(first) == EPOCH[1:]


def test_training_and_validation_run_side_by_side(rows):
    validation, seen = pipeline(rows[:8], 4, shuffle=False), []
    for step, batch in enumerate(pipeline(rows, 4)):
        seen.append(row_numbers(batch))
        if step % 50 == 0:
            assert take(validation) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert seen == EPOCH


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_can_go_on_without_disturbing_its_parent(rows):
    loader = pipeline(rows, 4)
    batches = iter(loader)
    take(batches, 2)
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    child = context.Process(target=lambda: (answers.put(take(batches, 3)), loader.close()))
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert answers.get() == EPOCH[2:5]
    assert take(batches) == EPOCH[2:]


def test_a_spawned_child_gets_the_same_batches(rows):
    with multiprocessing.get_context("spawn").Pool(1) as children:
        assert children.apply(take, [pipeline(rows, 4)]) == EPOCH


SCRIPT = """
import asyncio, itertools, sys, threading
import streamtok as st

calls = itertools.count()
def stall(batch):
    if next(calls):
        print("stalled", flush=True)
        threading.Event().wait()
    return batch

if sys.argv[1:]:
    corpus = st.open_corpus(sys.argv[1], dtype="uint16")
else:
    corpus = st.synthetic(10**9, vocab_size=99)
rows = st.windows(corpus, 64)
pipeline = st.Pipeline(rows, 4, output="numpy", stages=[stall])
"""


@pytest.fixture(params=["computed", "file"])
def source(request, tmp_path):
    """The arguments of `SCRIPT`."""
    with open(tmp_path / "train.bin", "wb") as file:
        file.truncate(2 * 10**8)
    return [tmp_path / "train.bin"] if request.param == "file" else []


@pytest.mark.parametrize(
    "ending",
    [
        "batches = iter(pipeline); next(batches)",
        "batches = iter(st.Pipeline(rows, 4, device='meta')); next(batches)",
        "batches = aiter(pipeline); asyncio.run(batches.__anext__())",
    ],
)
def test_a_script_that_keeps_its_iterator_exits_quietly(ending, source):
    command = [sys.executable, "-W", "always", "-c", SCRIPT + ending, *source]
    job = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (job.returncode, job.stderr) == (0, "")


@pytest.mark.parametrize("loop", ["list(pipeline)", "asyncio.run(drain())"])
def test_ctrl_c_interrupts_a_stall_quietly(loop, source):
    ending = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
async def drain():
    async for _ in pipeline: pass
try:
    {loop}
except KeyboardInterrupt:
    sys.exit(7)
"""
    command = [sys.executable, "-W", "always", "-c", SCRIPT + ending, *source]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"stalled\n"
        job.send_signal(signal.SIGINT)
        assert job.communicate(timeout=60) == (b"", b"")
    assert job.returncode == 7


def test_running_out_of_descriptors_is_an_error_and_not_a_hang(source):
    ending = """
import errno, os, resource
pipeline = st.Pipeline(rows, 4, output="numpy")
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
hoard = []
try:
    while True:
        hoard.append(os.dup(1))
except OSError:
    pass
for attempt in (lambda: next(iter(pipeline)), lambda: rows.corpus.read(0, 9)):
    try:
        attempt()
    except OSError as error:
        print(errno.errorcode[error.errno])
for descriptor in hoard:
    os.close(descriptor)
next(iter(pipeline))
print(pipeline.step)
"""
    command = [sys.executable, "-c", SCRIPT + ending, *source]
    job = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert job.stdout.split() == ["EMFILE", "EMFILE", "1"]


def test_importing_streamtok_imports_nothing_heavy():
    heavy = "{'torch', 's3fs', 'jax', 'pyarrow', 'aiohttp', 'transformers'}"
    code = f"import streamtok, sys; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_threads_that_share_an_iterator_get_each_batch_once_and_all_end(rows):
    for _ in range(10):
        batches, seen = iter(pipeline(rows, 4, prefetch=3)), []
        drain = lambda batches=batches, seen=seen: seen.extend(take(batches))  # noqa: E731
        threads = [threading.Thread(target=drain, daemon=True) for _ in range(3)]
        for thread in threads:
            thread.start()
        wait_until(lambda threads=threads: not any(thread.is_alive() for thread in threads))
        assert sorted(seen) == sorted(EPOCH)


def test_threads_that_evaluate_on_one_pipeline_each_get_every_batch():
    loader = pipeline(counting_rows(200), 4, evaluation=True)
    expected, interval_s = take(loader), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as threads:
            assert list(threads.map(take, [loader] * 30)) == [expected] * 30
    finally:
        sys.setswitchinterval(interval_s)
