"""The pictures of two examples in the manual, drawn from the examples' own code. It needs PyTorch."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = "#b8cfe5", "#d95f02"


def example(page: str) -> dict:
    """What the page's first example leaves defined."""
    exec(re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1], names := {})
    return names


def schedules() -> None:
    names = example("other-trainers.md")
    arms = {"curriculum": names["schedule"], **names["schedule"].controls()}
    shown = ("curriculum", "target_only", "mixed", "replay_0.3")
    figure, axes = plt.subplots(1, len(shown), figsize=(9, 2.3), sharey=True, layout="constrained")
    for ax, name in zip(axes, shown, strict=True):
        sources = np.sort(arms[name].rows(0)[0], axis=1)[:, ::-1].T
        ax.pcolormesh(sources, cmap=ListedColormap(COLOURS), vmin=0, vmax=1)
        ax.set(title=f"{name}: {names['train'](arms[name], 0):.3f}", xlabel="update")
    axes[0].set(ylabel="rows in the batch", yticks=[0, 8, 16])
    keys = [
        Patch(color=colour, label=name) for colour, name in zip(COLOURS, arms["mixed"].sources, strict=True)
    ]
    figure.legend(handles=keys, loc="outside right center", frameon=False)
    figure.savefig(DOCS / "figures" / "schedules.png", dpi=110)


def slopes() -> None:
    loss = jax.jit(jax.vmap(jax.value_and_grad(example("pipelines.md")["validation_loss"], has_aux=True)))
    logs, near = np.linspace(-4, 2, 49), np.array([-1.0, 1.0])
    figure, axes = plt.subplots(1, 3, figsize=(9, 2.5), sharey=True, layout="constrained")
    for stage, ax in enumerate(axes):
        (values, _), gradients = loss(jnp.zeros((len(logs), 3)).at[:, stage].set(logs))
        at = np.abs(logs).argmin()
        ax.plot(logs, values, label="solved at each μ")
        ax.plot(near, values[at] + near * gradients[at, stage], color=COLOURS[1], label="jax.grad at μ = 1")
        ax.set(xlabel=f"log μ of stage {stage + 1}")
    axes[0].set(ylabel="validation loss")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(DOCS / "figures" / "slopes.png", dpi=110)


schedules()
slopes()
