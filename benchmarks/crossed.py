"""fastphi's side of each comparison on several large categories."""

from .crossed_workloads import CROSSED_WORKLOADS
from .workloads import measure_peak_bytes


class CrossedWorkloads:
    params, param_names, timeout = list(CROSSED_WORKLOADS), ["workload"], 900

    def setup(self, name):
        workload = CROSSED_WORKLOADS[name]
        self.run, self.data = workload.run, workload.generate_data()
        self.run(workload.generate_data(0.1))  # compiles the kernels

    def time_run(self, name):
        self.run(self.data)

    def track_memory_beyond_the_input(self, name):
        return measure_peak_bytes(self.run, self.data)

    track_memory_beyond_the_input.unit = "bytes"
