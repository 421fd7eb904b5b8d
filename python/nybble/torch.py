"""Low-bit layers for torch models. This module imports torch; `import nybble` does not."""

import json
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch

from nybble import frameworks
from nybble._checks import show
from nybble.ops.linear import arguments, linear
from nybble.weights import Weight, quantize

__all__ = ["Linear", "swap_linears"]

_OPTIONS = "options"  # the entry of a state_dict that holds an export's plain values, as the bytes of JSON
# An export that has lost one of these arrays still makes a Weight, but a wrong one. So the options list them too.
_OPTIONAL, _STORED_APART = ("zero_points", "g_idx", "scale"), "tensor"


class Linear(torch.nn.Module):  # type: ignore[misc]
    """`torch.nn.Linear` over a frozen `Weight`. Gradients pass through it to its input.

    The weight follows the module from device to device, and keeps its format when the module is cast.

    Args:
        weight: ``[out_features, in_features]``. If it is not in torch, it goes to the bias's device, or the CPU.
        bias: ``[out_features]``.
        input_format: As for `nybble.linear`.
    """

    def __init__(self, weight: Weight, bias: torch.Tensor | None = None, *, input_format: str | None = None) -> None:
        super().__init__()
        if not isinstance(weight, Weight):
            raise TypeError(f"weight is a {type(weight).__name__}, but must be a Weight; make one with nybble.quantize")
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {weight.shape}, but must be one matrix, [N, K]")
        if bias is not None and not isinstance(bias, torch.Tensor):
            raise TypeError(f"bias is a {type(bias).__name__}, but must be a torch tensor")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias has shape {list(bias.shape)}, but needs [{weight.shape[0]}]")
        arguments(None, weight, bias, None, input_format, 0)
        self.out_features, self.in_features = weight.shape
        self.weight, self.input_format = weight, input_format
        self.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias.detach(), False))
        # The weight's arrays are no buffers, which torch would cast and save. This empty one goes where they should.
        self.register_buffer("_place", _place_of(weight, bias), persistent=False)
        self._follow()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return linear(x, self.weight, self.bias, input_format=self.input_format)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.weight.format!r}"

    def _follow(self) -> None:
        if getattr(self.weight._arrays[0], "is_meta", False):  # it has no values to move, and waits for a state_dict
            arrays = (torch.zeros_like(array, device=self._place.device) for array in self.weight._arrays)
            self.weight = Weight._assemble(self.weight._meta, arrays)
        self.weight = self.weight.to(self._place)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Linear":
        super()._apply(fn, recurse)
        self._follow()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        export = self.weight.export()
        tensors = {name: value for name, value in export.items() if isinstance(value, torch.Tensor)}
        options = {name: value for name, value in export.items() if name not in tensors}
        options |= {name: _STORED_APART for name in _OPTIONAL if name in tensors}
        tensors[_OPTIONS] = torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8, device="cpu")
        destination.update({f"{prefix}weight.{name}": tensor for name, tensor in tensors.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        stem = f"{prefix}weight."
        others = {key: value for key, value in state.items() if not key.startswith(stem)}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)
        export = {key.removeprefix(stem): value for key, value in state.items() if key.startswith(stem)}
        if _OPTIONS not in export:
            missing.append(stem + _OPTIONS)
            return
        try:
            options = json.loads(frameworks.to_numpy(export.pop(_OPTIONS)).tobytes())
            if lost := [name for name in _OPTIONAL if name in options and name not in export]:
                raise ValueError(f"it was saved with {stem}{lost[0]}, which is missing")
            weight = Weight.from_export({**options, **export})
            if weight.shape != self.weight.shape:
                raise ValueError(f"it has shape {weight.shape}, but the layer needs {self.weight.shape}")
        except (TypeError, ValueError) as error:
            errors.append(f"cannot load {prefix}weight: {error}")
            return
        if metadata.get("assign_to_params_buffers"):
            self._place = _place_of(weight)
        self.weight = weight.to(self._place)


def _place_of(weight: Weight, bias: torch.Tensor | None = None) -> torch.Tensor:
    tensors = (array for array in (bias, *weight._arrays) if isinstance(array, torch.Tensor))
    return next(tensors, torch.empty(0, device="cpu")).new_empty(0, dtype=torch.uint8)


def swap_linears(
    model: torch.nn.Module,
    weights: str | Mapping[str, object],
    *,
    skip: str | Iterable[str] = (),
    group_size: int | None = None,
    input_format: str | None = None,
) -> torch.nn.Module:
    """Replace a model's `torch.nn.Linear` layers with `Linear`, in place, and return it. An error changes nothing.

    Subclasses stay, since they may do more than multiply.

    Args:
        model: Each new layer is on the device of the old one, or where its weight is if that was the meta device.
        weights: A format to which to quantize the model's own weights. Or a mapping, such as an opened checkpoint: a
            layer is then replaced if ``"<its name>.weight"`` is a `Weight` there, and takes the bias beside it.
        skip: Layers to leave, by name or by shell pattern, such as ``"lm_head"`` or ``"*.gate"``.
        group_size: As for `nybble.quantize`.
        input_format: As for `nybble.linear`.
    """
    if not isinstance(model, torch.nn.Module) or type(model) is torch.nn.Linear:
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch module with linear layers inside it")
    if not isinstance(weights, str | Mapping):
        raise TypeError(f"weights is {show(weights)}, but must be a format's name or a mapping of names to Weights")
    if group_size is not None and not isinstance(weights, str):
        raise ValueError("group_size is given, but the weights are quantized already; leave it out")
    layers = {name: m for name, m in model.named_modules(remove_duplicate=False) if type(m) is torch.nn.Linear}
    skipped: set[torch.nn.Linear] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip has {show(pattern)}, but must hold names of layers or patterns")
        if not (matches := [layer for name, layer in layers.items() if fnmatchcase(name, pattern)]):
            raise ValueError(f"skip has {show(pattern)}, which matches none of the linear layers {show(list(layers))}")
        skipped.update(matches)

    swapped: dict[torch.nn.Linear, Linear] = {}  # a layer that is shared stays so
    for name, layer in layers.items():
        if layer in skipped or layer in swapped:
            continue
        try:
            if isinstance(weights, str):
                weight: object = quantize(layer.weight.detach(), weights, group_size=group_size)
            elif not isinstance(weight := weights.get(f"{name}.weight"), Weight):
                continue
            bias = None if isinstance(weights, str) else weights.get(f"{name}.bias")
            swapped[layer] = _replacement(layer, weight, bias, input_format)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot swap the layer {name}: {error}") from None
    if not swapped:
        raise ValueError("no layer was swapped: none is a torch.nn.Linear that is not skipped and has a weight")
    for name, layer in layers.items():
        if layer in swapped:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, swapped[layer])
    return model


def _replacement(layer: torch.nn.Linear, weight: Any, stored_bias: Any, input_format: str | None) -> Linear:
    if weight.shape != layer.weight.shape:
        raise ValueError(f"its Weight has shape {weight.shape}, but needs {tuple(layer.weight.shape)}")
    place, bias = _place_of(weight) if layer.weight.is_meta else layer.weight.detach(), layer.bias
    if stored_bias is not None:
        bias = frameworks.like(frameworks.to_numpy(stored_bias), place).to(layer.weight.dtype)
    elif bias is not None and bias.is_meta:
        raise ValueError("its bias is on the meta device, and the weights have none for it")
    replacement = Linear(weight.to(place), bias, input_format=input_format)
    replacement.train(layer.training)
    return replacement
