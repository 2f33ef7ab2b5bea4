"""The arrays that a call may pass: one row each. Every other layer reads this table."""

from typing import NamedTuple


class Role(NamedTuple):
    # What the last dimensions run along: M, N or K. Dimensions before two of them are the batch.
    axes: str
    neutral: float = -0.0  # what a kernel uses in its absence, to leave every bit as it is
    scales: str | None = None  # the operand whose rows it multiplies


# In the order of `gemm`'s arguments, and of the addresses that a call hands to its plan.
ROLES = {
    "A": Role("mk"),
    "B": Role("nk"),
    "C": Role("mn"),
    "bias": Role("n"),
    "scale_a": Role("mk", neutral=1.0, scales="A"),
    "scale_b": Role("nk", neutral=1.0, scales="B"),
}
# The gate is a second product. It has these arrays of its own, in the roles that they name.
GATE = {"gate": "B", "gate_bias": "bias", "scale_gate": "scale_b"}
# The arrays of `epilogue_args`, and the results that an epilogue returns after C.
INPUTS = tuple(f"array {place} of epilogue_args" for place in range(1, 9))
OUTPUTS = tuple(f"result {place}" for place in range(2, 5))
# What a quantized weight has beside its codes, which take the weight's own place.
PACKED_PARTS = ("scales", "zeros", "permutation")
PACKED = tuple(f"{part} of {weight}" for weight in ("B", "gate") for part in PACKED_PARTS)

# A plain call passes only the roles. The numbers of `epilogue_args` follow the last address.
ARRAYS = (*ROLES, *GATE, "groups", *INPUTS, *PACKED)
WORKSPACE = "workspace"
BUFFERS = (*ARRAYS, *OUTPUTS, WORKSPACE)

# The epilogue reads one element of each of these for a row or a column of C.
VECTORS = tuple(ROLES)[3:]
EPILOGUE_INPUTS = tuple(name for name in VECTORS if not ROLES[name].scales)


def role_of(name: str) -> Role:
    return ROLES[GATE.get(name, name)]
