"""MNIST turned from 0° to 90° in small steps, as `cl-theory rotated-mnist` runs it."""

import argparse

import cl_theory as cl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="results/rotated-mnist", help="the folder for tables and figures")
parser.add_argument("--seeds", type=int, default=48)
args = parser.parse_args()

cl.experiments.rotated_mnist(args.seeds, out=args.out).show()
