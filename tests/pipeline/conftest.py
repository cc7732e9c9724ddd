import pytest

from tests.support.counting import counting_rows


@pytest.fixture(params=["array", "files"])
def rows(request, tmp_path_factory):
    """The module's `NUM_ROWS` counting windows. Arrays and files are read in different ways."""
    folder = tmp_path_factory.mktemp("rows") if request.param == "files" else None
    return counting_rows(request.module.NUM_ROWS, folder=folder)
