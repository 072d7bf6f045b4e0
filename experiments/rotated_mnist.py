"""MNIST turned from 0° to 90° in small steps, as `cl-theory rotated-mnist` runs it."""

from _options import options

import cl_theory as cl

args = options(__doc__, "rotated-mnist", seeds=48)
cl.experiments.rotated_mnist(args.seeds, out=args.out).show()
