"""Deciding from a distribution's metadata whether its source may be trained on."""

import re
from importlib.metadata import Distribution

PERMISSIVE = re.compile(
    r"\b(MIT|0?BSD|Apache|PSF|Python Software Foundation|CNRI-Python|ISC|Zlib|BSL-1\.0|CC0|Unlicense)\b", re.IGNORECASE
)
RESTRICTED = re.compile(
    r"\b([AL]?GPL|MPL\b|General Public Licen|Mozilla Public|Eclipse Public|proprietary|LicenseRef|NVIDIA)",
    re.IGNORECASE,
)


def permissive_licence(distribution: Distribution) -> str | None:
    """The declared licence, or None unless every part of the declaration is known to be permissive."""

    def field(name: str) -> list[str]:
        return [value.strip() for value in distribution.metadata.get_all(name) or []]

    expression, free_text = field("License-Expression"), field("License")
    classifiers = [
        classifier.rpartition(" :: ")[2]
        for classifier in field("Classifier")
        if classifier.startswith("License ::") and not classifier.endswith("OSI Approved")
    ]
    origin = field("Name") + field("Author") + field("Author-email")
    if RESTRICTED.search("\n".join(expression + free_text + classifiers + origin)):
        return None
    # The free-text field may hold a whole licence, whose first line is its title.
    declared = " AND ".join(expression or classifiers or [text.partition("\n")[0] for text in free_text])
    return declared if all(PERMISSIVE.search(part) for part in re.split(" AND | OR ", declared)) else None
