from tests.pipeline.conftest import rows  # noqa: F401
