from collections.abc import Callable, Sequence
from typing import Any

plan: Any  # the constants, enums and record layouts of cuda/megakernel/plan.h

class View:
    """An array's memory. `array` is a View, a DLPack capsule, or has the DLPack C exchange API; `dtype` relabels it."""

    def __init__(self, array: object, dtype: str | None = None, writes: bool = False) -> None: ...
    @staticmethod
    def from_address(
        address: int, shape: Sequence[int], dtype: str, device: int | None, byte_strides: Sequence[int] | None = None
    ) -> View: ...
    def to_capsule(self, owner: object) -> object: ...
    @property
    def address(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> int | None: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...

class Op:
    """Arrays are whatever View takes. cpp/ops/ says what each op's arrays and integers are."""

    name: str
    outputs: int  # the results after these are scratch
    states: int  # so many of the last arrays are updated in place
    def plan(
        self, arrays: list[Any], integers: Sequence[int], outs: list[Any] | None = None
    ) -> list[tuple[tuple[int, ...], str]]: ...
    def run(
        self,
        arrays: list[Any],
        integers: Sequence[int],
        outs: list[Any],
        allocate: Callable[[tuple[int, ...], str], object] | None,
        stream: int | None,
    ) -> None: ...

class Layout:
    name: str
    columns: int
    block_bytes: int
    scale_bytes: int
    code_width: int
    code_bytes: int

class Stream:
    def __init__(self, device: int, handle: int) -> None: ...

class Tier:
    name: str
    linear_tiles: int
    cuda_version: int
    def pack(self, source: View, target: int, first_row: int, row_step: int, stream: Stream) -> None: ...
    def decode(self, launch: bytes, blocks: int, stream: Stream) -> None: ...
    def read(self, address: int, nbytes: int, stream: Stream, /) -> None: ...

def override_tier(address: int) -> Tier | None: ...
def built_tiers() -> list[Tier]: ...
def choose_tier(capability: int, forced: str) -> Tier: ...
def ops() -> list[Op]: ...
def layouts() -> list[Layout]: ...
def xla_handler() -> object: ...
