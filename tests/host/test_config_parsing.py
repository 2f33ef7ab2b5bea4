import pytest

from simplegemm import selection
from simplegemm.benchmark.cases import Case
from simplegemm.configs import FAMILIES, Sm90, parse
from simplegemm.core import dtypes
from simplegemm.core.device import for_target


def test_every_config_reads_back_as_it_prints():
    found = selection.candidates(Case(dtypes.FP16, 16, 256, 8191).problem(), for_target("sm_90"))
    found += [family() for family in FAMILIES.values()]
    assert [parse(repr(config)) for config in found] == found


def test_short_forms():
    assert parse(" sm90 ") == Sm90()
    assert parse("Sm90(tile=[64,64,64])") == Sm90(tile=(64, 64, 64))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no family"),
        ("Sm91()", "use one of Sm"),
        ("Sm90(", "cannot be read"),
        ("Sm90(3)", "cannot be read"),
        ("Sm90()()", "cannot be read"),
        ("Sm90(stages=exit())", "cannot be read"),
        ("Sm90(tiles=3)", "tiles"),
        ("Sm90(tile=(1, 2))", "3 positive integers"),
        ("Sm90(stages=0)", "a positive integer"),
        ("Sm90(stages=True)", "a positive integer"),
        ("Sm90(schedule='fast')", "pingpong"),
    ],
)
def test_bad_text_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)
