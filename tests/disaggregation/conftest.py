from tests.cache.families import family  # noqa: F401
from tests.serve.conftest import serving  # noqa: F401
