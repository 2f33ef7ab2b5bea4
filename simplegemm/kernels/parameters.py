"""Passes a record to a kernel as one parameter.

The DSL makes a parameter of each number, and the driver copies them one by one at every launch.
"""

from typing import Any

import cutlass
from cutlass import cute


class AsStruct:
    """Stands for a record of numbers in a kernel's call. The kernel receives the record itself."""

    def __init__(self, record: tuple) -> None:
        self.record = record
        fields = {f"word{at}": x for at, x in enumerate(cutlass.extract_mlir_values(record))}
        self.kind = cute.make_native_struct("Words", **{name: x.type for name, x in fields.items()})
        self.struct = self.kind(**fields)

    def __extract_mlir_values__(self) -> list:
        return cutlass.extract_mlir_values(self.struct)

    def __new_from_mlir_values__(self, values: list) -> Any:
        return cutlass.new_from_mlir_values(self.record, list(self.kind(*values)))
