"""fastphi's side of each comparison with the peers, and start-up."""

import os
import tempfile

import fastphi as fp

from .workloads import START_UP, WORKLOADS, build_gradient_call, make_data, measure_peak_bytes, time_process


class Workloads:
    params = [name for name, workload in WORKLOADS.items() if workload.column_count < 1000]  # noqa: RUF012
    param_names, timeout = ["workload"], 300

    def setup(self, name):
        self.run, self.data = WORKLOADS[name].run, WORKLOADS[name].generate_data()
        self.run(self.data)

    def time_run(self, name):
        self.run(self.data)

    def track_memory_beyond_the_input(self, name):
        return measure_peak_bytes(self.run, self.data)

    track_memory_beyond_the_input.unit = "bytes"


class Gradient:
    params, param_names = [24, 256], ["features"]

    def setup(self, feature_count):
        self.gradient = build_gradient_call(feature_count, 5_000_000)
        self.gradient()

    def time_gradient(self, feature_count):
        self.gradient()

    def peakmem_gradient(self, feature_count):
        self.gradient()


class OneRow:
    def setup(self):
        data = make_data(fp.BSpline(16), 1, row_count=1000)
        self.model, self.x = fp.fit(data.basis, data.X, data.y), data.X[:1]
        self.model.predict(self.x)

    def time_predict(self):
        self.model.predict(self.x)


class StartUp:
    params, param_names, timeout = ["cold", "warm"], ["cache"], 300

    def track_fit_and_predict(self, cache):
        with tempfile.TemporaryDirectory() as directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": directory}
            cold = time_process(START_UP, environment)
            return cold if cache == "cold" else time_process(START_UP, environment)

    track_fit_and_predict.unit = "seconds"
