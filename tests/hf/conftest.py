from attention.conftest import backend  # noqa: F401
