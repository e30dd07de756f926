"""The package's version."""

from importlib import metadata


def installed_version() -> str:
    try:
        return metadata.version("dsa-runtime")
    except metadata.PackageNotFoundError:
        return "(not installed)"
