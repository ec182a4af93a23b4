"""The benchmark workloads, on fewer rows, keep their results and take no more passes over the data."""

import pytest

from benchmarks import pins

EXPECTED_PINS = pins.read_pins("reduced")
# These take several seconds each, and are left to `python -m benchmarks.pins`.
SLOW_WORKLOADS = {"products_bernoulli", "products_normal_skewed", "products_bernoulli_skewed", "logistic_path_small"}


@pytest.mark.parametrize("name", [name for name in EXPECTED_PINS if name not in SLOW_WORKLOADS])
def test_workload_keeps_its_result_and_pass_count(name):
    pin = pins.measure_pin(name, "reduced")
    assert pins.compute_relative_error(pin, EXPECTED_PINS[name]) <= pins.RESULT_RTOL
    assert pin.pass_count <= EXPECTED_PINS[name].pass_count
