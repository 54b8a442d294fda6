"""Says where the blocks of each tensor lie, when several ranks have written them into parts."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, StringConstraints

from trainer.storage.documents import Document

PartName = Annotated[str, StringConstraints(pattern=r"^[\w-]+\.safetensors$")]


class Block(BaseModel):
    """A box of a tensor. It is stored under `key` in a part, which is a safetensors file."""

    part: PartName
    key: str
    offsets: list[int]
    sizes: list[int]


class StoredTensor(BaseModel):
    dtype: str  # as safetensors names it, such as F32
    shape: list[int]
    blocks: list[Block] = []


class TensorIndex(Document):
    FORMAT = "shardline.tensors"

    tensors: dict[str, StoredTensor] = {}
    parts: dict[PartName, str] = {}  # the SHA-256 of each

    @staticmethod
    def merged(indexes: Iterable["TensorIndex"]) -> "TensorIndex":
        whole = TensorIndex()
        for index in indexes:
            whole.parts |= index.parts
            for name, tensor in index.tensors.items():
                empty = StoredTensor(dtype=tensor.dtype, shape=tensor.shape)
                whole.tensors.setdefault(name, empty).blocks += tensor.blocks
        return whole
