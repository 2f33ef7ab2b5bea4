"""A card's costs: fitted to its timings, stored, and used by selection."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simplegemm import nvidia, selection
from simplegemm.benchmark import fitting, populations, refining, sweep
from simplegemm.benchmark.cases import LAYOUTS, Case
from simplegemm.benchmark.layer_cases import LayerCase
from simplegemm.benchmark.tuning import normalized
from simplegemm.configs import Sm80
from simplegemm.core import shipped
from simplegemm.core.device import describe, for_target
from simplegemm.core.dtypes import BF16, INT8
from simplegemm.core.problem import MAX_SIZE
from simplegemm.selection import calibration, tables

HOPPER = for_target("sm_90")
SHIPPED = shipped.ROOT / "configs"


def test_fit_learns_what_the_card_prefers(command, gpu, monkeypatch):
    """On this card, only the narrowest tile is fast."""

    def times(case, configs, microseconds):
        return [(microseconds * (1 if each.blk[0] == 16 else 5),) * 2 for each in configs]

    monkeypatch.setattr(sweep, "launcher", lambda case, config, device: config)
    monkeypatch.setattr(sweep, "sweep", times)
    monkeypatch.setattr(fitting, "fit", partial(fitting.fit, rounds=200))
    unseen = Case(BF16, 900, 3000, 2000).problem()
    assert nvidia.make_plan(unseen, describe(0), Sm80()).config.blk[0] > 16
    result = command("tune", "--fit", "--family", "sm80", "--population", "serve", "--count", 45)
    assert result.status == 0 and "Saved the costs" in result.out
    assert nvidia.make_plan(unseen, describe(0), Sm80()).config.blk[0] == 16
    device, timings = fitting.read(tables.user_folder() / "fake-h100.timings.json.gz")
    assert device == describe(0) and len(timings) == 45


def samples_where(times, seed, count):
    cases = populations.draw("serve", seed, count)
    entrants = (sweep.entrants(normalized(case), HOPPER, None, Random(0)) for case in cases)
    timings = [
        fitting.Timings(
            case, {config: (times(case, config, x),) * 2 for config, x in found.items()}
        )
        for case, found in zip(cases, entrants, strict=True)
    ]
    return fitting.samples_by_family(timings, HOPPER)["Sm90"]


def test_a_refinement_learns_what_depends_on_the_sizes(monkeypatch):
    """On this card, multicast is slow for few rows and nothing else is for many."""

    def times(case, config, estimate):
        return estimate * (1.3 if (config.cluster == (1, 1)) == (case.m > 400) else 1)

    seen, unseen = samples_where(times, 0, 120), samples_where(times, 1, 30)
    fitted = fitting.fit(seen, rounds=100)
    tables.user_folder().mkdir()
    calibration.save(tables.user_folder(), HOPPER, {"Sm90": refining.refined(seen, fitted)})
    saved = calibration.correction_for(HOPPER, "Sm90")
    assert fitting.mean_loss(unseen, saved) < 0.6 * fitting.mean_loss(unseen, fitted)

    monkeypatch.setattr(refining, "RATE", 1e-12)  # so that going on from it changes nothing
    survey = unseen[0].survey
    again = survey.estimates(refining.refined(seen[:40], saved))
    assert again == pytest.approx(survey.estimates(saved), rel=0.01)


def test_a_gated_case_keeps_its_gate_in_the_timings(tmp_path):
    case = LayerCase(BF16, 64, 512, 256, gate=True, activation="silu")
    timings = [fitting.Timings(fitting.as_stored(case), {Sm80((32, 64, 32)): (7.5, 4.25)})]
    fitting.write(tmp_path / "timings", HOPPER, timings)
    assert fitting.read(tmp_path / "timings") == (HOPPER, timings) and timings[0].case == case


def test_a_fit_that_gains_nothing_is_not_saved(command, gpu, monkeypatch):
    monkeypatch.setattr(sweep, "launcher", lambda case, config, device: config)
    monkeypatch.setattr(sweep, "sweep", lambda case, configs, _: [(1, 1)] * len(configs))
    monkeypatch.setattr(fitting, "fit", partial(fitting.fit, rounds=20))
    result = command("tune", "--fit", "--family", "sm80", "--population", "serve", "--count", 45)
    assert result.status == 0 and "no costs are saved" in result.out
    assert calibration.correction_for(describe(0), "Sm80") is None


def test_fit_refusals(refusal, gpu, monkeypatch):
    monkeypatch.setattr(sweep, "launcher", lambda case, config, device: config)
    monkeypatch.setattr(sweep, "sweep", lambda case, configs, _: [(1, 1)] * len(configs))
    assert "a fit needs 40" in refusal("tune", "--fit", "64x64x64")
    assert "--no-save" in refusal("tune", "--fit", "--no-save")


@pytest.mark.parametrize(
    "text",
    [
        "{",
        '{"format": "simplegemm-costs", "version": 1, "families": {"Sm90": [[0], [1], [[0, 1]]]}}',
        '{"format": "simplegemm-costs", "version": 1, "families": {"Sm90": {"ranges": {}, '
        '"weights": {"launch": [0, 1]}}}}',
        *(
            '{"format": "simplegemm-costs", "version": 1, "families": {"Sm90": {"ranges": {"x": '
            '[0, 1]}, "weights": {"launch": [0, 1]}, "refinement": {"facts": {"m": [0, 9]}, '
            f'"traits": {{}}, "layers": {layers}}}}}}}}}'
            for layers in ("[]", "[[]]", "[[[1, 2, 3]]]", "[[[1, NaN]]]", "[[[1, 2], [3, 4]]]")
        ),
    ],
)
def test_damaged_costs_are_named_and_passed_over(text):
    tables.user_folder().mkdir()
    calibration.path_in(tables.user_folder(), HOPPER).write_text(text)
    with pytest.warns(UserWarning, match="ignores the costs in .*sm-90.costs.json"):
        assert nvidia.make_plan(Case(BF16, 300, 512, 512).problem(), HOPPER, None).config


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("nvidia-*.gz")), ids=lambda path: path.name)
def test_the_shipped_costs_fit_the_shipped_timings(monkeypatch, path):
    """Fails when a cost model's features change and the costs are not fitted again."""
    monkeypatch.setattr(shipped, "TABLES", SHIPPED)
    device, timings = fitting.read(path)
    for family, samples in fitting.samples_by_family(timings[::10], device).items():
        loss = fitting.mean_loss(samples, calibration.correction_for(device, family))
        assert loss < 0.02 and loss <= fitting.mean_loss(samples, None)


sizes = st.builds(
    lambda bits, part: max(1, (MAX_SIZE >> bits) // part), *[st.integers(0, 30), st.integers(1, 7)]
)


@pytest.mark.filterwarnings("error")
@given(sizes, sizes, sizes, sizes, st.sampled_from(LAYOUTS), st.sampled_from([BF16, INT8]))
def test_the_shipped_costs_rank_any_size(m, n, k, batch, layout, dtype):
    """The network is far outside what it was fitted to on most of these."""
    n = min(n, 2**40 // m)
    batch = max(1, min(batch, 2**40 // (m * n), 2**55 // ((m + n) * k)))
    k = min(k, 2**55 // (m + n))
    with patch.object(shipped, "TABLES", SHIPPED):
        problem = normalized(Case(dtype, m, n, k, batch, layout))
        times = selection.survey(problem, HOPPER, None)[1].estimates(
            calibration.correction_for(HOPPER, "Sm90")
        )
    assert np.isfinite(times).all() and times.min() > 1


def test_a_hopper_card_without_costs_borrows_them_and_other_cards_do_not(monkeypatch):
    monkeypatch.setattr(shipped, "TABLES", SHIPPED)
    assert calibration.correction_for(replace(HOPPER, name="H800"), "Sm90")
    assert calibration.correction_for(for_target("sm_80"), "Sm80") is None


@pytest.mark.parametrize("name", populations.POPULATIONS)
def test_batch_invariant_picks_never_split_k(name):
    for case in populations.draw(name, seed=0, count=6):
        problem = normalized(case)._replace(batch_invariant=True)
        for family in (None, Sm80()):
            found = selection.candidates(problem, HOPPER, family)
            assert {
                (x.split_k, x.partition.cluster_splits, x.partition.stream_k) for x in found
            } == {(1, 1, False)}
        assert len({each.blk[2] for each in found}) == 1


def test_a_refit_leaves_out_the_shapes_whose_speed_is_published(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    import fit_costs

    of_gpt2, of_suite = Case(BF16, 3072, 768, 8192, layout="mn"), Case(INT8, 4096, 4096, 4096)
    unseen, path = Case(BF16, 3072, 768, 8200), tmp_path / "card.timings.json.gz"
    fitting.write(path, HOPPER, [fitting.Timings(x, {}) for x in (of_gpt2, unseen, of_suite)])
    with patch.object(fit_costs, "fit_and_save") as fit:
        fit_costs.main(path)
    fit.assert_called_once_with(tmp_path, HOPPER, [(unseen, {})])
