import pytest

import streamtok as st
from tests.recipes.kitchen import RECIPE, write_corpora


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    write_corpora(folder := tmp_path_factory.mktemp("recipes"))
    return folder


@pytest.fixture
def cook(folder):
    def build(text=RECIPE, batch_size=4, name="run.yaml", **options):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return st.Pipeline.from_recipe(folder / name, batch_size, output="numpy", **options)

    return build
