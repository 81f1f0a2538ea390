"""The ways for a matrix to be narrow. In each, W = (code − zero point) · group scale · scale."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

E4M3 = "e4m3"
"""The 8-bit float with no infinity. It is held as its byte, since not every device has the type."""
GROUP_TYPES = ("bfloat16", "float16", "float32", E4M3)
PARTS = ("weight", "scale", "group_scale", "zero_point")
LAYER_MATRICES = r"(layers|conditioning)\.(?!.*router).*"
"""Those that `--quantize` rounds, as a pattern of their paths in the model."""


class Part(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Format:
    codes: Literal["int8", "e4m3", "int4", "e2m1"]
    """Those of 4 bits lie two to a byte, the even column in the low half. int4 is offset by 8."""
    scale: Literal["times", "over"] | None = "times"
    """Whether each row is multiplied by a number of its own, or divided by one."""
    group: int | None = None
    """So many neighbours in a row share a group scale."""
    group_type: str = "bfloat16"
    zero_points: bool = False
    """Whether each group has one."""

    def __post_init__(self) -> None:
        is_known = self.codes in ("int8", E4M3, "int4", "e2m1") and self.group_type in GROUP_TYPES
        has_group = type(self.group) is int and self.group > 0
        if not (is_known and self.scale in ("times", "over", None)) or (
            self.group and not has_group
        ):
            raise ValueError(f"there is no such format as {self}")

    @property
    def bits(self) -> int:
        return 4 if self.codes in ("int4", "e2m1") else 8

    @property
    def name(self) -> str:
        return {E4M3: "fp8", "e2m1": "nvfp4"}.get(self.codes, self.codes)

    def parts(self, shape: tuple[int, ...]) -> dict[str, Part]:
        """The arrays that hold a matrix of this shape, or a stack of them."""
        *rows, columns = shape
        codes = "int8" if self.codes == "int8" else "uint8"
        parts = {"weight": Part((*rows, columns * self.bits // 8), codes)}
        if self.scale:
            parts["scale"] = Part(tuple(rows), "float32")
        if self.group:
            groups = *rows, columns // self.group
            parts["group_scale"] = Part(groups, self.group_type.replace(E4M3, "uint8"))
            parts |= {"zero_point": Part(groups, "int8")} if self.zero_points else {}
        return parts

    def fitted(self, columns: int) -> Format:
        """With groups that divide a row. One that cannot be packed in pairs takes int8."""
        if self.bits == 4 and columns % 2:
            return INT8
        return replace(self, group=math.gcd(self.group, columns)) if self.group else self


INT8 = Format("int8")
FORMATS = {
    "int8": INT8,
    "int4": Format("int4", "times", 32, E4M3, zero_points=True),
    "fp8": Format("e4m3"),
    "nvfp4": Format("e2m1", "times", 16, "e4m3"),
}
"""The usual form of each. That of int4 is what `--quantize` makes."""
ROUNDINGS = ("int8", "int4")
"""Those that float weights can be rounded to."""
