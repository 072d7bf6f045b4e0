"""The slides' Gaussian experiment with its controls, as `cl-theory gaussian` runs it."""

from _options import options

import cl_theory as cl

args = options(__doc__, "gaussian", seeds=400)
cl.experiments.gaussian(args.seeds, out=args.out).show()
