"""File checksums."""

import hashlib
from pathlib import Path


def sha256_of(*paths: Path) -> str:
    """The SHA-256 of the files' contents, joined in the order given."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**16):
                digest.update(block)
    return digest.hexdigest()
