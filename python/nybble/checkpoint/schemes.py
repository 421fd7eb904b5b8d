"""What a checkpoint's configuration says about the quantization of each module."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nybble._checks import show
from nybble.checkpoint import known_keys
from nybble.checkpoint.files import read_json

# Where AutoGPTQ and AutoAWQ kept their settings before these moved into config.json.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_METHODS = ("auto-round", "awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4", "mxfp8")
# auto-round writes the tensors of other methods. Its own packing is GPTQ's with the zero points stored as they are.
_AUTO_ROUND_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), ("gptq", "gptq")),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), ("gptq", "gptq_v2")),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), ("awq", "gemm")),
    "auto_round:llm_compressor": ("auto-round", None),  # floats, named as compressed-tensors names them
}
_AUTO_ROUND_FLOATS = ("mx_fp", "mx_fp_rceil", "mx_fp4", "mx_fp8", "nv_fp", "nv_fp4")

Settings = dict[str, Any]


class Schemes:
    """`method` is None if nothing names one. ModelOpt's tensors describe themselves, so its own file is not needed."""

    def __init__(self, config: Mapping[str, Any], place: Path | str) -> None:
        """`place` is the checkpoint's folder, or else what errors call a config that has none."""
        self.settings = (
            _section(config, "quantization_config")
            or _section(_section(config, "text_config"), "quantization_config")
            or _section(config, "compression_config")
            or _section(config, "quantization")
        )
        self.settings = {key: value for key, value in self.settings.items() if value is not None}
        for name, method in SIDE_FILES.items():
            applies = isinstance(place, Path) and self.settings.get("quant_method", method) == method
            if applies and (side := read_json(Path(place, name))):
                self.settings = {"quant_method": method} | side | self.settings
        self.method = str(self.settings["quant_method"]).lower() if "quant_method" in self.settings else None
        if self.method is not None and self.method not in _METHODS:
            raise ValueError(f"quant_method in {place} is {show(self.method)}, but nybble reads {', '.join(_METHODS)}")
        if self.method == "auto-round":
            packing = str(self.settings.get("packing_format", "auto"))
            if packing not in _AUTO_ROUND_PACKINGS:
                raise ValueError(f"packing_format in {place} is {show(packing)}, which nybble does not read")
            self.method, format = _AUTO_ROUND_PACKINGS[packing]
            self.settings |= {"quant_method": self.method, "checkpoint_format": format}
        self._refuse_unsupported(place)

    def _refuse_unsupported(self, place: Path | str) -> None:
        for settings in (
            self.settings,
            *_sections(self.settings, "dynamic"),
            *_sections(self.settings, "extra_config"),
        ):
            known_keys.refuse_unknown(settings, known_keys.SETTINGS, place)
        for group in _sections(self.settings, "config_groups") if self.method == "compressed-tensors" else ():
            known_keys.refuse_unknown(group, known_keys.GROUP, place)
            known_keys.refuse_unknown(_section(group, "weights"), known_keys.WEIGHTS, place)
        if self.settings.get("backend") == "llm-awq":
            raise ValueError(f"backend in {place} is 'llm-awq', which packs otherwise than the AWQ that nybble reads")
        if _section(self.settings, "moe_sparsity_config").get("method", "prune") != "prune":
            raise ValueError(f"{place} has a moe_sparsity_config that replaces experts, which nybble does not do")
        if _section(self.settings, "sparsity_config").get("format", "dense") != "dense":
            raise ValueError(f"{place} has a sparsity_config, but nybble reads no sparse formats")
        for transform in _sections(_section(self.settings, "transform_config"), "config_groups"):
            locations = [str(use.get("location")) for use in _list(transform, "apply") if isinstance(use, dict)]
            if not all(location.startswith("weight_") for location in locations):
                raise ValueError(f"{place} has a transform_config that rotates activations, which nybble does not do")

    @classmethod
    def of_folder(cls, folder: Path) -> "Schemes":
        return cls(read_json(folder / "config.json"), folder)

    @property
    def rounds_weights(self) -> bool:
        """Some methods can also describe a model of which only the activations or the caches are quantized."""
        groups = any(group.get("weights") for group in _sections(self.settings, "config_groups"))
        if self.method == "modelopt":
            return groups or bool(self.settings.get("quant_algo"))
        return groups if self.method == "compressed-tensors" else self.method is not None

    def with_overrides(self, module: str) -> Settings:
        """GPTQ's settings, after the module's entry in auto-round's "extra_config" or GPTQModel's "dynamic"."""
        extra = self.settings.get("extra_config") or {}
        for key in [module] if module in extra else reversed(extra):  # a key is a name, a part of one or a pattern
            if key in module or (not re.fullmatch(r"[\w.]+", key) and _matches(f".*(?:{key})", module)):
                return self.settings | _section(extra, key)
        dynamic = _section(self.settings, "dynamic")
        for pattern in dynamic:
            if _matches(re.sub(r"^[+-]:", "", pattern), module):
                return self.settings | _section(dynamic, pattern)
        return self.settings

    def group_of(self, module: str) -> Settings:
        """compressed-tensors' settings for the module's weights. A name outranks a pattern, and that a class."""
        if self.method == "auto-round":
            settings = self.with_overrides(module)
            if (kind := settings.get("data_type")) not in _AUTO_ROUND_FLOATS:
                raise ValueError(f"its data_type is {show(kind)}, but must be one of {', '.join(_AUTO_ROUND_FLOATS)}")
            return {"type": "float", "num_bits": settings.get("bits"), "group_size": settings.get("group_size")}
        if self.method != "compressed-tensors":
            raise ValueError(f"it is named as compressed-tensors does, but quant_method is {show(self.method)}")
        for entry in map(str, _list(self.settings, "ignore")):
            if entry == module or (entry.startswith("re:") and _matches(entry[3:], module)):
                raise ValueError(f"it is quantized, but the config's ignore list has {show(entry)}")
        groups = [group for group in _sections(self.settings, "config_groups") if group.get("weights")]
        targets = {str(target): group for group in groups for target in _list(group, "targets")}
        patterns = [target for target in sorted(targets) if target.startswith("re:") and _matches(target[3:], module)]
        # A file does not say which class a module has, but with one group there is no need to know.
        for target in (module, *patterns, *(["Embedding"] if "embed" in module else []), "Linear"):
            if target in targets:
                return _section(targets[target], "weights")
        if len(groups) != 1:
            raise ValueError(f"none of the {len(groups)} config_groups has it among its targets")
        return _section(groups[0], "weights")


def _section(settings: Mapping[str, Any], key: str) -> Settings:
    section = settings.get(key) or {}
    if not isinstance(section, Mapping):
        raise ValueError(f"{key} in the checkpoint's configuration is {show(section)}, but must be a JSON object")
    return dict(section)


def _sections(settings: Settings, key: str) -> list[Settings]:
    parent = _section(settings, key)
    return [_section(parent, name) for name in parent]


def _list(settings: Settings, key: str) -> list[Any]:
    items = settings.get(key) or []
    if not isinstance(items, list):
        raise ValueError(f"{key} in the checkpoint's configuration is {show(items)}, but must be a JSON array")
    return items


def _matches(pattern: str, module: str) -> bool:
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise ValueError(f"the configuration's pattern {show(pattern)} is no regular expression: {error}") from None
