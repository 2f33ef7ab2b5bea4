from collections import Counter
from itertools import product

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from simplegemm.core import dtypes, rewrite
from simplegemm.core.roles import BUFFERS
from simplegemm.core.workspace import Workspace
from simplegemm.frontend import operands
from simplegemm.nvidia.planner import KERNEL_BATCH_DIMENSIONS, normalize

describe = operands.describe


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


@st.composite
def problems(draw):
    batch = draw(st.lists(st.integers(1, 3), max_size=4))
    m, n, k = (draw(st.sampled_from([1, 2, 4])) for _ in range(3))

    def tensor(*shape):
        """Dense half the time, since only then do dimensions merge; else padded and permuted."""
        if draw(st.booleans()):
            return empty(*shape)
        order = draw(st.permutations(range(len(shape))))
        stored = empty(*(shape[axis] + draw(st.integers(0, 1)) for axis in order))
        return stored.permute([order.index(axis) for axis in range(len(shape))])[
            tuple(map(slice, shape))
        ]

    b_batch = [draw(st.sampled_from([1, size])) for size in batch]
    a_batch = [
        size if other == 1 else draw(st.sampled_from([1, size]))
        for size, other in zip(batch, b_batch, strict=True)
    ]

    def scale(sizes, rows):
        shape = draw(st.sampled_from([None, (1,), (rows, 1), (*sizes, 1, 1), (*sizes, rows, 1)]))
        return shape and empty(*shape, dtype=torch.float32)

    matrices = tensor(*a_batch, m, k), tensor(*b_batch, n, k), tensor(*batch, m, n)
    problem = describe(*matrices, empty(n), scale(batch, m), scale(b_batch, n))
    return rewrite.swap(problem) if draw(st.booleans()) else problem  # gives a bias for each row


def products(problem, loop=None):
    """Each multiplication as the addresses of its scaled factors, its sum and its bias."""
    found = Counter()
    for starts in (loop or rewrite.HostLoop()).moved([0] * len(BUFFERS)):
        for *batch, i, j, p in product(
            *map(range, (*problem.batch, problem.m, problem.n, problem.k))
        ):
            a = address(problem.a, starts, *batch, i, p)
            b = address(problem.b, starts, *batch, j, p)
            scale_a = address(problem.scale_a, starts, *batch, i, 0)
            scale_b = address(problem.scale_b, starts, *batch, j, 0)
            c, bias = (
                address(problem.c, starts, *batch, i, j),
                address(problem.bias, starts, *batch, i, j),
            )
            found[frozenset([(a, scale_a), (b, scale_b)]), c, bias] += 1
    return found


def address(matrix, starts, *index):
    if matrix is None:
        return None
    pairs = zip(index, (*matrix.batch_strides, *matrix.strides), strict=True)
    inside = sum(at * stride for at, stride in pairs) * matrix.dtype.size
    return matrix.buffer, starts[BUFFERS.index(matrix.buffer)] + inside


@settings(max_examples=150)
@given(problems(), st.integers(0, 2))
def test_rewritten_problems_multiply_the_same_elements(problem, keep):
    expected = products(problem)
    assert products(rewrite.swap(problem)) == expected
    assert products(rewrite.merge_batches(problem)) == expected
    inner, loop = rewrite.peel_batches(problem, keep)
    assert products(inner, loop) == expected and len(inner.batch) <= keep
    for starts in loop.moved([0] * len(BUFFERS)):
        assert all(
            starts[BUFFERS.index(each.buffer)] % each.alignment == 0 for each, _ in inner.operands()
        )
    inner, loop = normalize(problem)
    assert products(inner, loop) == expected and len(inner.batch) <= KERNEL_BATCH_DIMENSIONS


def test_dense_batches_merge_and_a_shared_b_folds_into_m():
    inner, loop = normalize(describe(empty(2, 3, 5, 8), empty(2, 3, 7, 8), None))
    assert (inner.batch, inner.m, loop.sizes) == ((6,), 5, ())
    inner, _ = normalize(describe(empty(2, 3, 5, 8), empty(7, 8), None))
    assert (inner.batch, inner.m) == ((), 30)


def test_workspace_matrices_are_aligned_and_apart():
    workspace = Workspace()
    first = workspace.matrix(dtypes.FP16, (3, 5), (2,))
    second = workspace.matrix(dtypes.FP32, (7, 1001), ())
    assert first.is_aligned_by_rows and second.is_aligned_by_rows and second.offset % 16 == 0
    assert second.offset >= 2 * first.batch_strides[0] * 2
    assert workspace.size >= second.offset + 7 * second.strides[0] * 4
