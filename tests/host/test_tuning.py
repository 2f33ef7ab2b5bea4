import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from simplegemm import nvidia, selection
from simplegemm.benchmark import random_cases, timing
from simplegemm.benchmark.cases import Case
from simplegemm.configs import Sm90, parse
from simplegemm.core import dtypes, shipped
from simplegemm.core.device import for_target
from simplegemm.selection import tables

DEVICE = replace(for_target("sm_90"), name="Fake H100", l2_bytes=2**16, memory_rate=3_352_320.0)
CASE = Case(dtypes.FP16, 128, 256, 512)
LIKE = Case(dtypes.BF16, 1, 1, 1)
PROBLEM = CASE.problem()
with patch.object(shipped, "TABLES", Path(os.devnull)):  # as in the tests, which have no costs
    RANKED = selection.ranked(PROBLEM, DEVICE, count=selection.SHORTLIST)
PICK, *_, OTHER, WORST = RANKED


def planned(config=None, problem=PROBLEM):
    return nvidia.make_plan(problem, DEVICE, config)


def write_user_table(text):
    path = tables.path_in(tables.user_folder(), DEVICE)
    path.parent.mkdir()
    path.write_text(text)
    return path


def test_the_users_table_wins_over_the_shipped_and_both_over_the_model():
    assert planned().config == PICK and "cost model" in planned().reason
    tables.save(shipped.TABLES, DEVICE, {PROBLEM: OTHER})
    assert planned().config == OTHER
    path = tables.save(tables.user_folder(), DEVICE, {PROBLEM: WORST})
    assert planned().config == WORST and str(path) in str(planned())


def test_an_entry_serves_only_configs_that_agree_with_it():
    tables.save(tables.user_folder(), DEVICE, {PROBLEM: WORST})
    assert planned(Sm90()).config == planned(Sm90(tile=WORST.tile)).config == WORST
    assert planned(Sm90(tile=(64, 48, 64))).config.tile == (64, 48, 64)
    assert planned(PICK).config == PICK


def test_keys_tell_apart_what_changes_the_best_config():
    changes = [{}, {"m": 129}, {"batch": 2}, {"layout": "kn"}, {"dtype": dtypes.BF16}, {"beta": 1}]
    changes += [{"out_dtype": dtypes.FP32}, {"bias": True}, {"activation": "relu"}]
    problems = [replace(CASE, **change).problem() for change in changes]
    problems += [PROBLEM._replace(**{x: getattr(PROBLEM, x)._replace(alignment=2)}) for x in "abc"]
    assert len(set(map(tables.key, problems))) == len(problems)
    assert tables.key(PROBLEM) == "128x256x512 fp16,fp16->fp16 kk"


@pytest.mark.parametrize(
    "text",
    [
        '{"format": "simplegemm-table", "version": 1, "entr',
        '{"format": "simplegemm-table", "version": 2, "entries": {}}',
        '{"format": "simplegemm-table", "version": 1, "entries": {"a": 1}}',
        "[]",
    ],
)
def test_a_table_that_cannot_be_read_warns_and_is_never_overwritten(text, refusal, gpu):
    path = write_user_table(text)
    with pytest.warns(UserWarning, match="ignores a tuning table"):
        assert planned().config == PICK
    with pytest.raises(ValueError, match=path.name):
        tables.save(path.parent, DEVICE, {PROBLEM: WORST})
    assert "move it away" in refusal("tune", "8x8x8") and not gpu.compiled
    assert path.read_text() == text


@pytest.mark.parametrize(
    "config", [repr(replace(PICK, tile=(100, 100, 64))), "Sm90()", "Sm90(tile=exit())", "Sm12"]
)
def test_a_bad_entry_warns_and_falls_back(config):
    write_user_table(tables.FORMAT.dumps({"entries": {tables.key(PROBLEM): config}}))
    with pytest.warns(UserWarning, match="ignores an entry"):
        assert planned().config == PICK


def test_simultaneous_saves_all_arrive(tmp_path):
    problems = [replace(CASE, m=m).problem() for m in range(1, 17)]
    with ThreadPoolExecutor(8) as pool:
        (path,) = set(pool.map(lambda each: tables.save(tmp_path, DEVICE, {each: PICK}), problems))
    assert set(tables.read(path)) == set(map(tables.key, problems))


def test_tune_saves_the_winner_and_reports_the_models_loss(command, gpu, tmp_path):
    gpu.our_time = lambda config: {WORST: 80.0, PICK: 100.0}.get(config, 90.0)
    result = command("tune", "128x256x512", "--json", tmp_path / "t.json")
    assert result.status == 0 and "25.0% slower on average" in result.out
    with warnings.catch_warnings(action="error"):
        assert planned().config == WORST
    assert {step.spec for step in planned().steps} <= gpu.compiled
    (row,) = json.loads((tmp_path / "t.json").read_text())["rows"]
    assert (row["winner"], row["model_loss"], row["peer_us"]) == (repr(WORST), 0.25, 150)
    measured = {parse(each["config"]): each["screened_us"] for each in row["candidates"]}
    assert measured == {each: gpu.our_time(each) for each in RANKED}
    # The model's pick is judged, not the table's.
    assert "25.0% slower on average" in command("tune", "128x256x512").out


def test_a_config_that_wins_only_when_flushed_is_not_saved(command, gpu, monkeypatch):
    def rotating(graphs, *_):
        gpu.our_time = lambda config: {WORST: 120.0}.get(config, 100.0)
        return gpu.time_graphs(graphs)

    gpu.our_time = lambda config: {WORST: 90.0, OTHER: 95.0}.get(config, 100.0)
    monkeypatch.setattr(timing, "rotating", rotating)
    assert command("tune", "128x256x512").status == 0
    assert planned().config == OTHER


def test_tune_options(command, gpu, tmp_path):
    gpu.our_time = lambda config: 50.0 if config == WORST else 100.0
    assert command("tune", "128x256x512", "--no-save").status == 0
    assert command("tune", "128x256x512", "--candidates", 2, "--table-dir", tmp_path).status == 0
    assert list(tables.read(tmp_path / "fake-h100.json").values()) == [repr(PICK)]
    assert not tables.user_folder().exists()


def test_a_row_that_fixes_a_config_is_not_saved(command, gpu, tmp_path):
    (tmp_path / "s.csv").write_text("m,n,k,options\n128,256,512,config=Sm90(stages=2)\n")
    assert "Saved 0 winners" in command("tune", "--suite", tmp_path / "s.csv").out


def test_a_wrong_winner_is_not_saved(refusal, gpu):
    gpu.corrupt = lambda c: c.add_(1)
    assert "1 of 1 problems failed" in refusal("tune", "128x256x512")
    assert "cost model" in planned().reason


def test_tune_refusals(refusal):
    assert "nothing to tune" in refusal("tune")
    assert "not MxNxK" in refusal("tune", "8x8")
    assert "needs a GPU" in refusal("tune", "8x8x8")


def test_random_cases_are_seeded_varied_and_bounded():
    cases = random_cases.random_cases(100, 1, LIKE)
    assert cases[:30] == random_cases.random_cases(30, 1, LIKE)
    assert not set(cases) & set(random_cases.random_cases(100, 2, LIKE))
    assert {case.group for case in cases} == set(random_cases.KINDS)
    assert len({case.layout for case in cases}) == 4
    assert 5 < sum(not case.problem().b.is_aligned for case in cases) < 40
    assert max(case.flops for case in cases) <= random_cases.MAX_FLOPS


def test_precompile_covers_every_plan(command, gpu):
    assert command("precompile", "--dtype", "bf16", "--epilogue", "bias+gelu,beta").status == 0
    for case in random_cases.random_cases(40, 0, LIKE):
        for terms in ({}, {"beta": 1}, {"bias": True, "activation": "gelu"}):
            assert {step.spec for step in replace(case, **terms).plan().steps} <= gpu.compiled


@pytest.mark.parametrize(
    ("options", "like"),
    [
        ("e4m3 --b-dtype e5m2 --scales row", {"b_dtype": dtypes.E5M2, "scales": "row"}),
        ("int8", {}),
        ("fp32", {}),
        ("fp32 --precision fp16x3", {"precision": "fp16x3"}),
        ("fp16 --config Sm75", {"config": parse("Sm75")}),
        ("c128", {}),
    ],
)
def test_precompile_covers_the_other_types(command, gpu, options, like):
    assert command("precompile", "--dtype", *options.split()).status == 0
    example = Case(dtypes.BY_NAME[options.split()[0]], 1, 1, 1, **like)
    for case in random_cases.random_cases(20, 0, example):
        assert {step.spec for step in case.plan().steps} <= gpu.compiled, case


def test_precompile_refusals(refusal, tmp_path):
    assert "takes no bias" in refusal(
        "precompile", "--target=sm_90", "--dtype=int8", "--epilogue=bias"
    )
    assert "--target sm_90" in refusal("precompile")
    assert "'sm_9' is unknown" in refusal("precompile", "--target", "sm_9")
    assert "join beta, bias" in refusal("precompile", "--epilogue", "relu+gelu")
    (tmp_path / "cache").write_text("a file, so that not even root can write in it")
    assert "Not a directory" in refusal("precompile", "--target", "sm_90")
