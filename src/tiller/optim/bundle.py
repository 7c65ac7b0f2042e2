"""Everything an agent trains and saves, under one set of names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tiller.core.errors import TillerError
from tiller.optim._state import Loader, join, save_part
from tiller.optim.gradients import average_gradients
from tiller.optim.optimizers import optimized, reset_optimizer


class Bundle:
    """Named parts that are saved, loaded, frozen and switched between modes together.

    A part is a module, a tensor, an optimiser, a `torch.Generator`, anything with `state_dict` and `load_state_dict`,
    or a list, dict or bundle of parts. `None` is left out. Every optimised parameter must belong to some part.

        bundle = Bundle(policy=policy, critics=[q1, q2], log_alpha=log_alpha, optimizer=optimizer)

    saves "policy.net.weight", "critics.0.net.weight", "log_alpha" and "optimizer.policy.net.weight.exp_avg". A
    parameter in several parts goes by the one that is first in the alphabet. Hyperparameters are not saved: they come
    from the code that builds the parts, and a scheduler among the parts restores its rates.

    Methods that take `names` act on those parts, or on all if none is given.
    """

    def __init__(self, **parts: Any) -> None:
        self.parts: dict[str, Any] = {}
        self._frozen: dict[int, Tensor] = {}
        for name in sorted(parts):
            self._add(name, parts[name])
        self._owners()

    def state_dict(self) -> dict[str, Tensor]:
        """All state as one flat dict of contiguous tensors. They may share storage with the parts: clone to keep."""
        owners = self._owners()
        return {key: value for item in self.parts.items() for key, value in save_part(*item, owners).items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copy `state`, from any device, into the parts. If keys or shapes do not fit, name them and load nothing."""
        loader = Loader(dict(state), self._owners())
        loads = [loader.prepare(name, part) for name, part in self.parts.items()]
        loader.check()
        for load in loads:
            load()

    def parameters(self, *names: str) -> list[Tensor]:
        """The parameters of modules and the bare tensors, each once."""
        return list({id(tensor): tensor for _, tensor in self._named_parameters(names)}.values())

    def freeze(self, *names: str) -> None:
        """Stop gradients to the parameters, until `unfreeze`."""
        for parameter in self.parameters(*names):
            if parameter.requires_grad:
                self._frozen[id(parameter)] = parameter.requires_grad_(False)

    def unfreeze(self, *names: str) -> None:
        """Undo `freeze`. What was frozen by other means, such as a target network, stays frozen."""
        for parameter in self.parameters(*names):
            if self._frozen.pop(id(parameter), None) is not None:
                parameter.requires_grad_(True)

    @contextmanager
    def train_mode(self, *names: str) -> Iterator[None]:
        """A context or decorator that puts modules in training mode, then gives each submodule its own mode back."""
        yield from self._mode(True, names)

    @contextmanager
    def eval_mode(self, *names: str) -> Iterator[None]:
        """A context or decorator that puts modules in evaluation mode, then gives each submodule its own mode back."""
        yield from self._mode(False, names)

    def reset_optimizers(self, *names: str) -> None:
        """Clear the optimisers' moments and step counts."""
        for part in self._select(names).values():
            if isinstance(part, Optimizer):
                reset_optimizer(part)

    def average_gradients(self, *names: str) -> None:
        """Replace each gradient by its mean over all ranks, as the function `average_gradients` does."""
        average_gradients(self.parameters(*names))

    def _mode(self, training: bool, names: tuple[str, ...]) -> Iterator[None]:
        roots = [part for part in self._select(names).values() if isinstance(part, nn.Module)]
        before = [(module, module.training) for root in roots for module in root.modules()]
        try:
            for root in roots:
                root.train(training)
            yield
        finally:
            for module, was_training in before:  # parents come first, and `train` may be overridden
                if module.training != was_training:
                    module.train(was_training)

    def _add(self, name: str, part: Any) -> None:
        if isinstance(part, nn.parallel.DistributedDataParallel):
            part = part.module  # names must not depend on the world size
        if isinstance(part, Bundle):
            part = part.parts
        stateful = hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
        if stateful or isinstance(part, Tensor | torch.Generator):
            if name in self.parts:
                raise TillerError(f"Two parts are named '{name}'.")
            self.parts[name] = part
        elif isinstance(part, Mapping | list | tuple):
            for key, item in sorted(part.items()) if isinstance(part, Mapping) else enumerate(part):
                self._add(f"{name}.{key}", item)
        elif part is not None:
            raise TillerError(f"Cannot save '{name}': {type(part).__name__} lacks state_dict or load_state_dict.")

    def _select(self, names: tuple[str, ...]) -> dict[str, Any]:
        chosen = {} if names else self.parts
        for name in names:
            matches = {key: part for key, part in self.parts.items() if f"{key}.".startswith(f"{name}.")}
            if not matches:
                raise TillerError(f"No part is named '{name}': the parts are {', '.join(self.parts)}.")
            chosen |= matches
        return chosen

    def _named_parameters(self, names: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
        for name, part in self._select(names).items():
            if isinstance(part, Tensor):
                yield name, part
            elif isinstance(part, nn.Module):
                yield from ((join(name, key), parameter) for key, parameter in part.named_parameters())

    def _owners(self) -> dict[int, str]:
        """The name of each parameter by its id, after checking that every optimised parameter has one."""
        owners = {id(tensor): name for name, tensor in reversed(list(self._named_parameters(())))}
        for name, part in self.parts.items():
            for parameter in optimized(part) if isinstance(part, Optimizer) else ():
                if id(parameter) not in owners:
                    raise TillerError(
                        f"'{name}' optimises a parameter of shape {tuple(parameter.shape)} that is in no part of the "
                        "bundle, so it would not be saved. Add the module or the parameter."
                    )
        return owners
