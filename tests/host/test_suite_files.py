import re

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from simplegemm.benchmark import suite
from simplegemm.benchmark.cases import Case
from simplegemm.configs import Sm90
from simplegemm.core import dtypes, shipped

HEADER = "class,dtype,batch,m,n,k,a_major,b_major,options\n"
TEXT = HEADER + "größe,bf16,2,4096,16,32,m,k,bias activation=relu\nb,fp16,1,1,2,3,k,n,\n"
CASES = [
    Case(dtypes.BF16, 4096, 16, 32, 2, "mk", bias=True, activation="relu", group="größe"),
    Case(dtypes.FP16, 1, 2, 3, 1, "kn", group="b"),
]


@pytest.fixture
def read(tmp_path):
    def from_contents(contents):
        path = tmp_path / "suite.csv"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return suite.read(path)

    return from_contents


SAVED_FORMS = {
    "plain": TEXT,
    "fenced": f"```csv\n{TEXT}```\n",
    "bom": TEXT.encode("utf-8-sig"),
    "windows-1252": TEXT.encode("windows-1252"),
    "exponents": TEXT.replace("4096", "4.096E+03").replace(",16,", ",1.6e1,"),
    "torch's names": TEXT.replace("bf16", "torch.bfloat16").replace("fp16", "half"),
    "utf-16 tabs": TEXT.replace(",", "\t").encode("utf-16"),
    "semicolons": "sep=;\n" + TEXT.replace(",", ";").replace("4096", "4096,00"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "capitals": re.sub("[a-z]", lambda letter: letter[0].upper(), TEXT),
    "spaces": TEXT.replace(",", " , ").replace("_major", " major"),
    "title and empty rows": 'My "shapes,,\n\n' + TEXT.replace("\n", "\n,,,\n\n"),
    "floats": TEXT.replace("4096", "4096.0"),
    "quotes": re.sub("[^,\n]+", r'"\g<0>"', TEXT),
    "notes": TEXT.replace("\n", ",notes\n"),
    "comment": TEXT + "# slow,fp16,1,9,9,9,k,k,\n",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_files_as_people_save_them(read, form):
    assert [row.case for row in read(SAVED_FORMS[form])] == CASES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@settings(max_examples=25, derandomize=True, suppress_health_check=list(HealthCheck))
@given(name=st.text(st.characters(categories=["Ll", "Lo", "Sm"], min_codepoint=128), min_size=1))
@example(name="q→k")
@example(name="می\u200cشود")
def test_a_name_in_unicode_is_never_garbled(read, encoding, name):
    (row,) = read(f"class,m,n,k\n{name},1E+06,2,3\n".encode(encoding))
    assert (row.group, row.case.m) == (name, 1_000_000)


def test_only_sizes_are_required_and_a_config_may_hold_spaces(read):
    (row,) = read('k,n,m,options\n1,2,3,"config=Sm90(tile=(64, 64, 64), stages=3) beta=0.5"')
    config = Sm90(tile=(64, 64, 64), stages=3)
    assert row.case == Case(dtypes.FP16, 3, 2, 1, beta=0.5, config=config, group="all")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a,fp61,1,8,8,8,k,k,", "type 'fp61' is unknown"),
        ("a,,1,8,8,8,k,k,", "dtype is ''"),
        ("a,fp16,1,8.5,8,8,k,k,", "m is '8.5'"),
        ("a,fp16,1,1.25E+01,8,8,k,k,", "m is '1.25E+01'"),
        ("a,fp16,1,1E+999999999,8,8,k,k,", "m is '1E+999999999'"),
        ("a,int64,1,8,8,8,k,k,", "type 'int64' is unknown"),
        ("a,fp16,1,8,0,8,k,k,", "n is '0'"),
        ("a,fp16,1,8,8,4.000,k,k,", "thousands separator"),
        ("a,fp16,1,8,8,9999999999,k,k,", "K is 9999999999"),
        ("a,fp16,1,8,8,8,n,k,", "use k or m"),
        ("a,fp16,1,8,8", "k is ''"),
        ("a,fp16,1,8,8,8,k,k,bais", "option 'bais' is unknown"),
        ("a,fp16,1,8,8,8,k,k,precision=tf33", "precision is 'tf33'"),
        ("a,e4m3,1,8,8,8,k,k,scales=column", "use one of tensor, row"),
        ("a,fp32,1,8,8,8,k,k,beta=1j", "needs a real number"),
        ("a,fp16,1,8,8,8,k,k,beta=nan", "beta is 'nan'"),
        ("a,fp16,1,8,8,8,k,k,activation=tanh", "activation is 'tanh'"),
        ("a,fp16,1,8,8,8,k,k,config=Sm90(tile=(8,8,8))", "quote a cell"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, row, cause):
    with pytest.raises(ValueError, match=f"line 4: .*{re.escape(cause)}"):
        read(f"title\n{HEADER}\n{row}\n")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "no header"),
        (b"PK\3\4" + bytes(range(256)), "CSV text"),
        (HEADER, "no rows"),
        ("m,n,k,dtpye\n1,1,1,bf16", "column 'dtpye' is unknown"),
        ("m,n,k,M\n1,1,1,2", "column m appears twice"),
        (TEXT + "\n" * suite.MAX_BYTES, "limit of 1 MiB"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_file_names_the_cause(read, contents, cause):
    with pytest.raises(ValueError, match=cause):
        read(contents)


def test_options_of_the_other_types(read):
    text = "m,n,k,dtype,options\n1,2,3,e4m3,scales=Row precision=fast b_dtype=e5m2\n"
    fp8, c64 = (row.case for row in read(text + "1,2,3,c64,alpha=1+2j beta=-0.5"))
    assert (fp8.scales, fp8.precision, fp8.b_dtype) == ("row", "fast", dtypes.E5M2)
    assert (c64.alpha, c64.beta) == (1 + 2j, -0.5)


def test_the_shipped_suite_reads_whole():
    rows = suite.read(shipped.SUITE)
    assert len({row.case for row in rows}) == len(shipped.SUITE.read_text().splitlines()) - 1
