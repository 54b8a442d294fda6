"""Training state: its nesting as JSON, and how a saved state is put back into the objects that it came from."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch

from trainer.errors import InputError


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Misfit(Exception):
    """A whole checkpoint does not fit the objects that are to be resumed."""


def is_dtensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "placements")  # the class is slow to import


def host_copy(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in weights.items()
    }


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields each value that holds no others, with its path, such as model['head.weight']."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}[{key!r}]")
    else:
        yield path, value


def describe(value: Any, keep: Callable[[str, torch.Tensor], str], path: str = "") -> Any:
    """Returns the nesting, in types that JSON has. `keep` gets each tensor with its path, and gives it a name."""
    if isinstance(value, torch.Tensor):
        return {"tensor": keep(path, value.detach())}
    if isinstance(value, dict):
        return {
            "dict": [
                [describe(key, keep), describe(item, keep, f"{path}[{key!r}]")] for key, item in value.items()
            ]
        }
    if isinstance(value, list | tuple):
        items = [describe(item, keep, f"{path}[{position}]") for position, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(
        f"A checkpoint cannot hold a {type(value).__name__}. Keep to tensors, numbers, text, lists and dicts."
    )


def rebuild(node: Any, fetch: Callable[[str, str], torch.Tensor], path: str = "") -> Any:
    """The reverse of `describe`. `fetch` gets each tensor's path and name."""
    if isinstance(node, list):
        return [rebuild(item, fetch, f"{path}[{position}]") for position, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return fetch(path, node["tensor"])
    if "tuple" in node:
        return tuple(rebuild(node["tuple"], fetch, path))
    pairs = ((rebuild(key, fetch), item) for key, item in node["dict"])
    return {key: rebuild(item, fetch, f"{path}[{key!r}]") for key, item in pairs}


def load(state: Mapping[str, Stateful], saved: Mapping[str, Any]) -> None:
    if unknown := saved.keys() - state.keys():
        raise Misfit(f"it holds {min(unknown)}, which session.restore was not given")
    for name, values in saved.items():
        item = state[name]
        if isinstance(item, torch.optim.Optimizer):
            _load_optimizer(name, item, values)
        elif isinstance(item, torch.amp.GradScaler) and not values:
            continue  # written where no loss scaling was needed
        else:
            try:
                item.load_state_dict(values)
            except RuntimeError as error:
                heading, _, faults = str(error).partition("\n")
                if not heading.startswith("Error(s) in loading state_dict"):
                    raise
                raise Misfit(f"in {name}, {faults.strip().splitlines()[0].rstrip('. ')}") from None


def _load_optimizer(name: str, optimizer: torch.optim.Optimizer, saved: Any) -> None:
    """Loads an optimizer's state, without the options that depend on the hardware that wrote it."""
    groups, saved_groups = optimizer.param_groups, saved["param_groups"]
    if [len(group["params"]) for group in groups] != [len(group["params"]) for group in saved_groups]:
        raise Misfit(f"its {name} had another number of parameters")
    for group, saved_group in zip(groups, saved_groups, strict=True):
        saved_group.update({key: group[key] for key in ("fused", "foreach", "capturable") if key in group})
    optimizer.load_state_dict(saved)
    # Checkpoints are contiguous, and a fused optimizer takes its moments to be laid out like their weights.
    for weight, moments in optimizer.state.items():
        for key, moment in moments.items():
            if not (isinstance(moment, torch.Tensor) and moment.dim() and moment.shape == weight.shape):
                continue
            if moment.stride() != weight.stride():
                moments[key] = torch.empty_like(weight, dtype=moment.dtype).copy_(moment)
