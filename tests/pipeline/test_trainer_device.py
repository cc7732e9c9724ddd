"""A trainer has the pipeline deliver on its device, unless the user has chosen one."""

import numpy as np

import streamtok as st
from tests.support.counting import counting_rows


def device_of(pipeline):
    return pipeline.peek()["inputs"].device.type


def test_batches_arrive_on_the_device_that_a_trainer_last_named():
    pipeline = st.Pipeline(counting_rows(20), 2)
    pipeline._deliver_on("meta")
    evaluating = pipeline.for_evaluation()
    assert (device_of(pipeline), device_of(evaluating)) == ("meta", "meta")
    evaluating._deliver_on("cpu")
    assert (device_of(pipeline), device_of(evaluating)) == ("meta", "cpu")


def test_the_users_device_and_other_outputs_are_left_alone():
    on_cpu = st.Pipeline(counting_rows(20), 2, device="cpu")
    in_numpy = st.Pipeline(counting_rows(20), 2, output="numpy")
    on_cpu._deliver_on("meta")
    in_numpy._deliver_on("meta")
    assert device_of(on_cpu) == "cpu"
    assert isinstance(in_numpy.peek()["inputs"], np.ndarray)
