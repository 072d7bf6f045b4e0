"""Diagnoses of a synthetic curriculum, where the guarantees bite, and of rotated MNIST. Needs MNIST."""

import numpy as np
from _options import options
from matplotlib.figure import Figure

import cl_theory as cl

args = options(__doc__, "diagnosis", seeds=48)
spheres = [cl.tasks.SphereRegression(np.full(5, 3.0 + 0.5**t), noise=0.2) for t in range(7)]
digits = cl.experiments.rotated_tasks(cl.data.load("mnist"), range(0, 91, 5), 50)
CURRICULA = {
    "sphere_regression": cl.Curriculum(cl.Stage(task, 1000, 0.01 * 2**t) for t, task in enumerate(spheres)),
    "rotated_mnist": cl.Curriculum(cl.Stage(task, 20, 3.0) for task in digits),
}

figure, tables, findings = Figure(figsize=(13, 4.2), layout="constrained"), {}, []
for (name, curriculum), ax in zip(CURRICULA.items(), figure.subplots(1, 2), strict=True):
    tables[name] = table = cl.diagnose(curriculum, seeds=args.seeds)
    cl.plot.diagnosis(table, ax=ax).set_title(name.replace("_", " "))
    print(table.to_dataframe().drop(columns="note").to_string(float_format="{:.3g}".format))
    findings.append(
        f"{name}: the bound says nothing at {int(table['vacuous'].sum())} of {len(curriculum)} stages."
    )

report = cl.experiments.Report({"seeds": args.seeds}, tables, {"diagnosis": figure}, findings)
report.save(args.out)
report.show()
