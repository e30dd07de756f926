from tests.cache.families import family  # noqa: F401
