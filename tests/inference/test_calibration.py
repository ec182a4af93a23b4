"""A few replicates of the simulations in benchmarks/reports/calibration.py and power.py."""

import functools

import numpy as np
import pytest
from scipy import stats

from benchmarks.reports import calibration, power

REPLICATE_COUNT = 16
POWER_REPLICATE_COUNT = 100

simulate_cell = functools.cache(functools.partial(calibration.simulate_cell, replicate_count=REPLICATE_COUNT))


def collect_results(names, penalties, keys):
    cells = [simulate_cell(name, penalty) for name in names for penalty in penalties]
    return np.concatenate([cell[key] for cell in cells for key in keys if key in cell])


@pytest.mark.parametrize("penalty", calibration.PENALTIES)
@pytest.mark.parametrize("name", calibration.SCENARIOS)
def test_each_family_is_approximately_calibrated(name, penalty):
    """So few replicates give no rejection rate, but they show p-values that are far from uniform."""
    p_values = collect_results([name], [penalty], calibration.NULL_TERMS)
    assert stats.kstest(p_values, "uniform").pvalue > 1e-3
    # One replicate's coverage has a standard deviation of about 0.1, so the bounds are about 3 standard errors wide.
    assert 0.87 < collect_results([name], [penalty], ["curve", "mean"]).mean() < 0.998


@pytest.mark.parametrize("penalty", calibration.PENALTIES)
def test_all_families_together_are_within_the_bounds(penalty):
    low, high = calibration.REJECTION_BOUNDS
    assert low < np.mean(collect_results(calibration.SCENARIOS, [penalty], calibration.NULL_TERMS) < 0.05) < high
    low, high = calibration.COVERAGE_BOUNDS
    assert low < collect_results(calibration.SCENARIOS, [penalty], calibration.INTERVALS).mean() < high


def test_a_smoothed_term_has_the_power_of_mgcv():
    differences = {}
    for alternative in [name for name in power.ALTERNATIVES if name != "null"]:
        case = "normal", alternative, POWER_REPLICATE_COUNT
        differences[alternative] = power.simulate_rejections(*case).mean() - power.load_mgcv_rejections(*case).mean()
    # The tests disagree on about 8% of the data sets, so a difference has the standard error √(0.08 / 100) = 0.028.
    assert min(differences.values()) > -0.06, differences
    assert np.mean(list(differences.values())) > 0, differences
