import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import ntrf_jax as ntrf
from ntrf_jax.cli.main import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = """
Audit Dataset Guarantee LayerFactors LearningCurve Model NTKClassifier NTKRegressor NtkBound
NtrfBound Spectrum Sweep Task TrainingRun alignment analytic_nngp analytic_ntk as_model audit
binary_labels binary_task displacement empirical_ntk error_rate flip_labels forward init_params
kernel_path layer_factors layer_ntks learning_curve linearize load_dataset load_neural_tangents
logistic_loss model_ntk normalize_rows ntk_bound ntrf_bound ntrf_forward ntrf_sgd online_guarantee
progress_bar project sgd sgd_sweep sharded_kernel spectrum train
"""


def test_public_names_are_pinned_and_documented():
    assert sorted(ntrf.__all__) == PUBLIC.split()
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    for name in ntrf.__all__:
        assert callable(getattr(ntrf, name))
        assert re.search(rf"\b{name}\b", page), name


@pytest.mark.parametrize(
    ("command", "function", "names"),
    [("audit", "audit", "cutoff route"), ("curve", "learning_curve", "targets delta tolerance")],
)
def test_a_command_has_its_functions_defaults(command, function, names):
    args = build_parser().parse_args([command])
    parameters = inspect.signature(getattr(ntrf, function)).parameters
    for name in ("depth", "seed", *names.split()):
        assert getattr(args, name) == parameters[name].default


def test_imports_are_light_and_change_no_setting():
    program = """
import sys, ntrf_jax.cli.main
assert not {"jax", "numpy"} & set(sys.modules)
import jax
settings = dict(jax.config.values)
from ntrf_jax import analytic_ntk, ntk_bound, ntrf_bound, sgd
assert not {"neural_tangents", "tensorflow_datasets", "sklearn", "matplotlib"} & set(sys.modules)
ntk_bound([[1.0, 0.0]], [1], depth=2)
assert settings.items() <= jax.config.values.items() and "tensorflow" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def can_run(example):
    """A step of `.ci/run` has PyTorch."""
    return "import torch" not in example or importlib.util.find_spec("torch")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    with jax.numpy_rank_promotion("allow" if page.stem == "your-model" else "raise"):
        exec("\n".join(filter(can_run, examples)), {})
    for words in re.findall(r"^(?:.*uv run )?ntrf ([^#\n]*)", text, re.MULTILINE):
        assert build_parser().parse_args(words.split()).command
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
