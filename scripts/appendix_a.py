"""Appendix A: separable data, Corollary A.2's construction and rates, and Lemma A.3."""

import argparse
from pathlib import Path

import jax
import numpy as np

import ntrf_jax as ntrf
from ntrf_jax.experiments.separable import error_rates, layer_comparison
from ntrf_jax.plots.separable import plot_separable
from ntrf_jax.theory.random_features import (
    embed_random_features,
    random_feature_forward,
    random_features,
)
from ntrf_jax.theory.separable import sample_separable, separating_construction

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", choices=("linear", "nonlinear"), default="nonlinear")
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--out", type=Path, default=Path("appendix_a.png"))
args = parser.parse_args()
dim, depth, margins = 5, 3, [0.005, 0.01, 0.02, 0.04]
shape = {"width": args.width, "depth": depth}

x, y = sample_separable(0, 300, dim, margins[-1], args.target)
params = ntrf.init_params(jax.random.key(0), dim, args.width, depth)
built = separating_construction(params, x, y, margins[-1])
print(f"Lemma C.1: margin {built.margin:.4f}, promised {built.promised_margin:.4f}")
print(
    f"Corollary A.2: at R = {built.radius:.1f} the largest loss is {built.largest_loss:.4f}, "
    f"promised {built.promised_loss:.4f}"
)

for kind in ("cube", "sphere"):
    first = random_features(jax.random.key(1), dim, args.width, kind)
    start, top = jax.random.normal(jax.random.key(2), (2, 1, args.width)) / args.width
    embedded = embed_random_features(first, start, top)
    outputs = ntrf.ntrf_forward(embedded.params, embedded.delta, x)
    gap = np.abs(outputs - random_feature_forward(first, top, x)).max()
    print(f"Lemma A.3, {kind}: within radius {embedded.radius:.2f}, outputs differ by {gap:.1e}")

sizes = [2**k for k in range(7, 14)]
rates = error_rates(sizes, margins, target=args.target, dim=dim, seeds=range(args.seeds), **shape)
layers = layer_comparison(x, y, [2.0**k for k in range(8)], seed=0, **shape)
title = f"Assumption A.1, {args.target} target, d = {dim}, m = {args.width}, L = {depth}"
plot_separable(title, rates, layers).savefig(args.out, dpi=200)
print(f"Wrote {args.out}")
