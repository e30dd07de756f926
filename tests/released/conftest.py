from tests.released.common import run_tool  # noqa: F401
