"""Checks a call's gate, epilogue and groups, and describes them in its Problem."""

import torch
from torch import Tensor

from ..core import dtypes
from ..core.dtypes import DType, Precision
from ..core.operand import Operand
from ..core.problem import Groups, Problem
from ..core.program import Program
from ..core.roles import INPUTS, OUTPUTS, ROLES
from . import operands
from .arrays import Tensors
from .operands import Options, describe_operand, describe_scale, describe_vector

# The dimensions of each array that may have one more, for the groups.
OF_ONE_GROUP = {
    "m": {"B": 2, "bias": 1, "scale_b": 2, "gate": 2, "gate_bias": 1, "scale_gate": 2},
    "k": {"C": 2, "bias": 1, **dict.fromkeys(INPUTS, 2)},
}


def describe(tensors: Tensors, options: Options) -> Problem:
    _check_scales_of_each_matrix(tensors)
    if (ends := tensors.get("groups")) is None:
        return _describe_one(tensors, options)
    axis = check_groups(tensors["A"], tensors["B"], ends)
    firsts, steps, count = {}, {}, len(ends)
    for name, dimensions in OF_ONE_GROUP[axis].items():
        if (tensor := tensors.get(name)) is not None and tensor.ndim == dimensions + 1:
            if len(tensor) != count and (len(tensor) != 1 or name in ("B", "C", "gate")):
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; groups has {count} ends")
            firsts[name], steps[name] = tensor[0], tensor.stride(0) * (len(tensor) > 1)
    if "gate" in tensors and (axis == "k" or "gate" not in firsts):
        raise ValueError("with groups, gate and B must both be G x N x K")
    if axis == "k" and "C" in tensors:
        if "C" not in firsts:
            raise ValueError(f"C has shape {tuple(tensors['C'].shape)}; it must be G x M x N")
        operands.check_own_memory(tensors["C"])
    one = _describe_one(tensors | firsts, options)
    _check_grouped(one, axis)
    if axis == "k":
        steps = dict.fromkeys(("C", *OUTPUTS), one.m * one.n * (count > 1)) | steps
    batch = one.map(lambda x, _: x._replace(batch_strides=(steps.get(x.buffer, 0),)), (count,))
    return batch._replace(groups=Groups(axis, ends.stride(0)))


def _check_scales_of_each_matrix(tensors: Tensors) -> None:
    """G x 1 could also be the blocks of a short K, which all G matrices share."""
    *batch, rows, _ = (1, 1, 1, *tensors["B"].shape)
    for name in ("scale_b", "scale_gate"):
        if name in tensors and tensors[name].shape == (batch[-1], 1) and batch[-1] not in (1, rows):
            raise ValueError(
                f"{name} has shape ({batch[-1]}, 1); one scale for each matrix of B is "
                f"({batch[-1]}, 1, 1), and blocks that they share need a first dimension of 1"
            )


def check_groups(a: Tensor, b: Tensor, ends: Tensor) -> str:
    """The axis that the groups cut."""
    if ends.dtype != torch.int32:
        raise TypeError(f"groups is {ends.dtype}; it must be torch.int32")
    if ends.ndim != 1 or ends.shape[0] == 0:
        raise ValueError(f"groups has shape {tuple(ends.shape)}; it must hold one end for each")
    if a.ndim != 2 or b.ndim not in (2, 3):
        raise ValueError(
            f"A has shape {tuple(a.shape)} and B has shape {tuple(b.shape)}; with groups, A is "
            "M x K, and B is G x N x K, or N x K for groups along K"
        )
    return "m" if b.ndim == 3 else "k"


def _check_grouped(problem: Problem, axis: str) -> None:
    if problem.a.dtype.is_complex:
        raise TypeError("complex operands take no groups; multiply each group in a call of its own")
    if axis == "m" and problem.k == 0 and not problem.is_empty:
        raise ValueError("groups of rows need a product, but K or alpha is 0")
    if axis == "k" and (problem.a.dtype.size == 1 or problem.precision == Precision.FP16X3):
        raise TypeError("groups along K take fp16, bf16, fp32 or fp64, and no precision='fp16x3'")


def result_types(tensors: Tensors, out_dtype: object, program: Program | None) -> list[DType]:
    """Of C, and of the epilogue's other results. A result that ends in a cast has that type."""
    a, b, c = tensors["A"], tensors["B"], tensors.get("C")
    if program is None:
        return [operands.output_type(a, b, c, out_dtype, operands.has_scales(tensors))]
    if a.is_complex():
        raise TypeError("complex operands take no gate or epilogue; apply it to the result")
    first, *others = program.casts
    if first is None:
        usual = operands.output_type(a, b, c, out_dtype, is_scaled=True)
        return [usual, *(each or usual for each in others)]
    usual = operands.output_type(a, b, None, None, is_scaled=True)
    wanted = c.dtype if c is not None else out_dtype and operands.as_torch_dtype(out_dtype)
    if wanted not in (None, first.torch):
        raise TypeError(f"the result must be {wanted}, but epilogue casts it to {first.torch}")
    if usual == dtypes.FP64:
        raise TypeError("the first result of float64 operands is float64; return the cast second")
    return [first, *(each or usual for each in others)]


def _describe_one(tensors: Tensors, options: Options) -> Problem:
    terms = options._asdict()
    del terms["config"], terms["program"], terms["weight"]
    plain: dict = {name: tensor for name, tensor in tensors.items() if name in ROLES}
    for name in ("gate_bias", "scale_gate"):
        if name in tensors and "gate" not in tensors:
            raise ValueError(f"{name} is given but gate is None; pass the gate's weight too")
    if options.program is None:
        return operands.describe(**plain, **terms)

    program = Program(options.program)
    first, *others = result_types(tensors, options.out_dtype, program)
    problem = operands.describe(**plain, **terms, result=first)
    shape, batch = (*problem.batch, problem.m, problem.n), problem.batch
    given = [name for name in INPUTS if name in tensors]
    new = [torch.empty(shape, dtype=each.torch, device="meta") for each in others]
    epilogue = problem.epilogue._replace(
        program=program,
        arrays=tuple(_input(name, tensors[name], problem) for name in given),
        outputs=tuple(
            describe_operand(name, each, problem.c.shape, batch)
            for name, each in zip(OUTPUTS, new, strict=False)
        ),
    )
    problem = problem._replace(epilogue=epilogue)
    return _with_gate(problem, tensors) if "gate" in tensors else problem


def _input(name: str, tensor: Tensor, problem: Problem) -> Operand:
    shape = (*problem.batch, *problem.c.shape)
    if tensor.dtype == torch.bool:
        tensor = tensor.view(torch.int8)
    if tensor.dtype not in dtypes.BY_TORCH or tensor.is_complex():
        raise TypeError(f"{name} is {tensor.dtype}; it must be floating point, int8, int32 or bool")
    if not operands.broadcasts_to(tensor.shape, shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must broadcast to {shape}")
    return describe_operand(name, torch.atleast_2d(tensor.detach()), problem.c.shape, problem.batch)


def _with_gate(problem: Problem, tensors: Tensors) -> Problem:
    gate, b, batch = tensors["gate"], tensors["B"], problem.batch
    if (gate.shape, gate.dtype) != (b.shape, b.dtype):
        raise ValueError(
            f"gate is {gate.dtype} of shape {tuple(gate.shape)}; "
            f"it must be like B, {b.dtype} of shape {tuple(b.shape)}"
        )
    if problem.reads_c:
        raise ValueError("a gated product takes no beta; add C in an epilogue, as one of its args")
    scale, bias = problem.b.scale, None
    if (given := tensors.get("scale_gate")) is not None:
        scale = describe_scale("scale_gate", given, gate, problem.b.shape, batch)
    elif "scale_b" in tensors and tensors["scale_b"].shape[-2:-1] not in ((), (1,)):
        raise ValueError("scale_b has more than one value for B, so the gate needs scale_gate")
    if problem.k and bool(problem.b.block_scale) != bool(
        given is not None and scale and scale.is_blocked
    ):
        raise ValueError("scale_b and scale_gate must both have a value for each block, or neither")
    if (given := tensors.get("gate_bias")) is not None:
        bias = describe_vector("gate_bias", given, problem.c.shape, batch, problem.c.dtype)
    weight = describe_operand("gate", gate, problem.b.shape, batch)
    weight = weight._replace(scale=scale if problem.k else None)
    return problem._replace(gate=weight, epilogue=problem.epilogue._replace(gate_bias=bias))
