"""From the tensors of one quantized module to the importer of its format."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import show
from nybble.checkpoint.schemes import Schemes, Settings
from nybble.checkpoint.uncompressed import rounded
from nybble.weights import Weight
from nybble.weights.arguments import FLOATS, check_dtype, check_matrices, either, float_scales
from nybble.weights.integers import pack_signed

_EXPONENTS = ("uint8", "float8_e8m0fnu")
_FLOAT_BITS = {"uint8": 4, "float8_e4m3fn": 8}
_GPTQ_VERSIONS = {"gptq": 1, "gptq_v2": 2}
# Symmetric zero points, as versions 1 and 2 store them.
_SYMMETRIC_WORDS = {4: (0x77777777, 0x88888888), 8: (0x7F7F7F7F, 0x80808080)}


class Parts(dict[str, NDArray[Any]]):
    """A module's tensors, by their role. One that its reader leaves out would have changed the values."""

    def __init__(self, tensors: dict[str, NDArray[Any]]) -> None:
        super().__init__(tensors)
        self._unread = set(tensors) - {"shape"}

    def __getitem__(self, role: str) -> NDArray[Any]:
        if role not in self:
            raise ValueError(f"its {role} tensor is missing")
        self._unread.discard(role)
        return super().__getitem__(role)

    def optional(self, role: str) -> NDArray[Any] | None:
        return self[role] if role in self else None  # noqa: SIM401 (get would not count as reading)

    def refuse_unread(self, format: str) -> None:
        if self._unread:
            raise ValueError(f"it has a {min(self._unread)} tensor, for which {format} has no place")


def read_words(parts: Parts, schemes: Schemes, module: str) -> Weight:
    """AWQ and GPTQ use the same names for different layouts."""
    settings = schemes.with_overrides(module)
    bits = settings.get("w_bit", settings.get("wbits"))  # older names
    group_size = settings.get("group_size", settings.get("q_group_size"))
    if _setting(settings, "quant_method", ("awq", "gptq"), None) == "awq":
        for key in ("version", "format", "checkpoint_format"):
            _setting(settings, key, ("gemm",), "gemm")
        _setting(settings, "bits", (4,), bits or 4)
        if "qzeros" in parts or settings.get("zero_point", True):
            zeros = parts["qzeros"]  # writers store symmetric ones too
        else:
            zeros = np.full(
                (*parts["scales"].shape[:-1], *parts["qweight"].shape[-1:]), _SYMMETRIC_WORDS[4][1], np.uint32
            )
        return Weight.from_awq(parts["qweight"], zeros, parts["scales"], group_size=group_size)

    _setting(settings, "is_marlin_format", (False,), False)
    format = _setting(settings, "checkpoint_format", tuple(_GPTQ_VERSIONS), settings.get("format", "gptq"))
    bits, zeros = _setting(settings, "bits", (4, 8), bits), parts["qzeros"]
    check_dtype("qzeros", zeros, ("int32",))
    # Files of one version get labelled as the other, which does no harm once symmetric zero points are known as such.
    if settings.get("sym") and any((zeros.view(np.uint32) == word).all() for word in _SYMMETRIC_WORDS[bits]):
        zeros = np.full(zeros.shape, _SYMMETRIC_WORDS[bits][_GPTQ_VERSIONS[format] - 1], np.uint32)
    options = {"bits": bits, "group_size": group_size, "version": _GPTQ_VERSIONS[format]}
    return Weight.from_gptq(parts["qweight"], zeros, parts["scales"], parts.optional("g_idx"), **options)


def read_packed(parts: Parts, schemes: Schemes, module: str) -> Weight:
    """compressed-tensors' weight_packed."""
    settings, codes, scales = schemes.group_of(module), parts["codes"], parts["scale"]
    if _setting(settings, "type", ("int", "float"), "int") == "int":
        if codes.dtype.name == "uint8":
            raise ValueError("the config's type is 'int', but weight_packed is uint8, as that of FP4 is")
        bits, shape = _setting(settings, "num_bits", (4, 8), 8), parts["shape"].ravel().tolist()
        if shape[:-1] != list(codes.shape[:-1]) or not shape:
            raise ValueError(f"weight_shape is {show(shape)}, but weight_packed has shape {codes.shape}")
        return _integers(parts, settings, codes, bits, shape[-1])
    _setting(settings, "num_bits", (4,), 4)
    _refuse_offsets(parts)
    group = _setting(settings, "group_size", (16, 32), None)
    if (group == 32) != (scales.dtype.name in _EXPONENTS):
        raise ValueError(f"the config's group_size is {group}, but weight_scale is {scales.dtype.name}")
    if group == 32:
        return Weight.from_mxfp4(codes, scales)
    return Weight.from_nvfp4(codes, scales, _reciprocal("weight_global_scale", parts["global_scale"]))


def read_blocks(parts: Parts, schemes: Schemes, module: str) -> Weight:
    """gpt-oss's experts."""
    return Weight.from_mxfp4(parts["codes"], parts["scale"])


def read_scaled(parts: Parts, schemes: Schemes, module: str) -> Weight:
    """A tensor that has kept its name, with scales beside it. Their dtypes tell the format."""
    codes, scales = parts["codes"], parts["scale_inv" if "scale_inv" in parts else "scale"]
    check_matrices("it", codes.shape)
    dtype, has_exponents = codes.dtype.name, scales.dtype.name in _EXPONENTS
    settings = schemes.group_of(module) if schemes.method in ("compressed-tensors", "auto-round") else {}
    if dtype == "int8" and settings.get("type") == "int":
        return _integers(parts, settings, pack_signed(codes, 8), 8, codes.shape[-1])  # a byte to a code of any width

    if dtype in FLOATS and settings:
        return _uncompressed(parts, settings, schemes.settings)

    if schemes.method in ("awq", "gptq"):
        raise ValueError(f"it is {dtype} with scales beside it, but quant_method is {schemes.method!r}")
    if dtype in _FLOAT_BITS:
        _setting(settings, "type", ("float",), "float")
        _setting(settings, "num_bits", (_FLOAT_BITS[dtype],), _FLOAT_BITS[dtype])
    _refuse_offsets(parts)
    if dtype == "uint8" and scales.dtype.name == "float8_e4m3fn":
        return Weight.from_nvfp4(codes, scales, parts["scale_2"])
    if dtype in ("uint8", "int8") and has_exponents:
        return Weight.from_mxfp4(codes, scales)
    if dtype == "float8_e4m3fn":
        if (
            "weight_scale_semantics" in schemes.settings
        ):  # GPTQModel's scales divide, under the name of those that multiply
            _setting(schemes.settings, "weight_scale_semantics", ("inverse",), None)
            scales = _reciprocal("weight_scale_inv", scales).astype(np.float32)
        if has_exponents and scales.shape == (*codes.shape[:-1], codes.shape[-1] / 32):
            return Weight.from_mxfp8(codes, scales)
        if scales.ndim == 4 and scales.shape[1::2] == (1, 1):  # ModelOpt's blocks
            scales = scales[:, 0, :, 0]
        block_size = settings.get("block_structure") or schemes.settings.get("weight_block_size")
        if settings.get("strategy") == "group":
            block_size = 1, settings.get("group_size")
        return Weight.from_fp8(codes, scales, block_size=block_size)
    found = ", ".join(f"{role} of {array.dtype.name}" for role, array in parts.items())
    raise ValueError(f"it has {found}, which is no format that nybble reads")


def _uncompressed(parts: Parts, settings: Settings, whole: Settings) -> Weight:
    """`settings` are those of the module's weights, and `whole` those of the checkpoint."""
    matrix, status = parts["codes"], whole.get("quantization_status")
    if status == "compressed" and whole.get("format", "dense") != "dense":
        raise ValueError(f"it is {matrix.dtype.name}, but the config says that it is {show(whole['format'])}")
    zeros = parts.optional("zero_point") if settings.get("symmetric", True) else parts["zero_point"]
    divisor = parts["global_scale"] if settings.get("strategy") == "tensor_group" else None
    grid = parts["scale"], zeros, divisor, parts.optional("g_idx")
    # After these two steps of its life cycle, compressed-tensors takes a weight to be rounded already.
    return Weight.from_dense(matrix if status in ("compressed", "decompressed") else rounded(matrix, *grid, settings))


def _reciprocal(name: str, scales: NDArray[Any]) -> NDArray[Any]:
    divisors = float_scales(name, scales)
    if not divisors.all():
        raise ValueError(f"{name} is 0, but it divides the weights")
    return np.asarray(1 / divisors.astype(np.float64))


def _integers(parts: Parts, settings: Settings, words: NDArray[Any], bits: int, columns: int) -> Weight:
    strategy = _setting(settings, "strategy", ("group", "channel", "tensor"), "group")
    g_idx = parts["g_idx"] if settings.get("actorder") in ("group", "dynamic", True) else parts.optional("g_idx")
    zeros = _zero_points(parts, settings, words, bits)
    scales, size = _by_row(parts["scale"], words), settings.get("group_size") if strategy == "group" else -1
    return Weight.from_integers(words, scales, zeros, g_idx, bits=bits, group_size=size, columns=columns)


def _zero_points(parts: Parts, settings: Settings, words: NDArray[Any], bits: int) -> NDArray[Any] | None:
    """Packed along the rows. They are stored unpacked beside unpacked codes, for a whole tensor, and in older files."""
    symmetric = settings.get("symmetric", True)
    if symmetric and "zero_point" not in parts:
        return None
    zeros = parts["zero_point"]
    is_packed = check_dtype("weight_zero_point", zeros, ("int8", "int32")) == "int32"
    if symmetric:
        if (zeros.view(np.uint32) != _SYMMETRIC_WORDS[bits][1] if is_packed else zeros).any():
            raise ValueError("it has zero points, but the checkpoint's configuration calls it symmetric")
        return None
    if is_packed:
        return zeros
    zeros, half = _by_row(zeros, words), 1 << bits - 1
    check_matrices("weight_zero_point", zeros.shape, "N, groups")
    if zeros.min() < -half or zeros.max() >= half:
        raise ValueError(f"weight_zero_point runs from {zeros.min()} to {zeros.max()}, beyond {bits} bits")
    return pack_signed(zeros.mT, bits).mT


def _by_row(values: NDArray[Any], codes: NDArray[Any]) -> NDArray[Any]:
    return np.full((*codes.shape[:-1], 1), values.flat[0]) if values.size == 1 else values


def _refuse_offsets(parts: Parts) -> None:
    if "zero_point" in parts and parts["zero_point"].astype(np.float32).any():
        raise ValueError("it has zero points, which nybble reads only for integer formats")


def _setting(settings: Settings, key: str, supported: tuple[Any, ...], default: Any) -> Any:
    value = default if settings.get(key) is None else settings[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise ValueError(f"{key} in the checkpoint's configuration is {show(value)}, but must be {either(supported)}")
    return value
