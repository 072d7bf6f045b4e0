"""The slides' Gaussian experiment with its controls, as `cl-theory gaussian` runs it."""

import argparse

import cl_theory as cl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="results/gaussian", help="the folder for tables and figures")
parser.add_argument("--seeds", type=int, default=400)
args = parser.parse_args()

cl.experiments.gaussian(args.seeds, out=args.out).show()
