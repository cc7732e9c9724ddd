import numpy as np
import pytest

from tests.rows.reference import ROW_TYPES, counting_documents


@pytest.fixture(params=ROW_TYPES)
def make_rows(request):
    return ROW_TYPES[request.param]


@pytest.fixture(scope="session")
def documents():
    return counting_documents(np.arange(300) * 7919 % 41 + 1)
