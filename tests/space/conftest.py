from tests.rows.conftest import documents, make_rows  # noqa: F401
