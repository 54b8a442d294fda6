"""What the functions return. Attributes are the keys that `--json` prints."""

from pydantic import BaseModel, ConfigDict


class Result(BaseModel):
    """Keys that are not declared are kept, and are attributes too."""

    model_config = ConfigDict(extra="allow", protected_namespaces=(), defer_build=True)
