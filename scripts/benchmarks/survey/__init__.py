"""Every public function and command, on random inputs of odd sizes."""

from benchmarks.survey import commands, data, kernels, models, solvers

GROUPS = kernels, models, solvers, data, commands
CASES = {f"survey-{name}": case for group in GROUPS for name, case in group.CASES.items()}
