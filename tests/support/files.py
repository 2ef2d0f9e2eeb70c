from tests.support.cli import history, snapshot  # noqa: F401
