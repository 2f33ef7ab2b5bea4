from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from simplegemm.frontend.overlap import Footprint, overlap, overlaps_itself


@st.composite
def footprints(draw):
    axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1, max_size=3))
    return Footprint(*zip(*axes, strict=True), draw(st.sampled_from([2, 4])))


def bytes_of(footprint, start=0):
    return [
        start + footprint.size * sum(map(int.__mul__, index, footprint.strides)) + byte
        for index in product(*map(range, footprint.shape))
        for byte in range(footprint.size)
    ]


@settings(max_examples=500)
@given(footprints(), footprints(), st.integers(-40, 40))
def test_overlap_agrees_with_listing_every_byte(first, second, distance):
    shared = set(bytes_of(first)) & set(bytes_of(second, distance))
    assert overlap(first, second, distance) == bool(shared)


@settings(max_examples=500)
@given(footprints())
def test_self_overlap_and_span_agree_with_listing_every_byte(footprint):
    listed = bytes_of(footprint)
    assert overlaps_itself(footprint) == (len(set(listed)) < len(listed))
    assert footprint.span == max(listed, default=-1) + 1
