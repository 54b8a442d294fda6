"""What a replica's launcher readies for all the ranks of its machine."""

from typing import NamedTuple


class Scratch(NamedTuple):
    downloads: str = ""  # a folder, so that ranks and restarts share one copy of the shards
    cache: str = ""  # the path of the shared memory for decoded images
