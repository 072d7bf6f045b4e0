"""The command that goes from text files to a schedule, a tuned language model and a verdict."""

from pathlib import Path
from typing import Annotated

import typer

from cl_theory._cli.messages import plain_errors
from cl_theory._cli.options import OUTPUT, AsJson, Encoding, Force, option

_TEXT, _MODEL, _TRAINING, _SEARCH = "The text", "The model", "Training", "The search"
_BY_MODEL = "by the model and the device"


def search(
    files: Annotated[
        list[Path],
        typer.Argument(help="Text, JSON Lines or Parquet files, the target last.", show_default=False),
    ],
    field: Annotated[
        str | None, option(_TEXT, "The field of each record that is scored.", "text or messages")
    ] = None,
    prompt: Annotated[str | None, option(_TEXT, "A field that comes before it, and is not scored.")] = None,
    test: Annotated[
        Path | None, option(_TEXT, "A file to test the target on.", "hold some of it out")
    ] = None,
    difficulty: Annotated[
        str | None,
        option(_TEXT, "Cut the target into sources, from easy to hard: by length, loss or a field."),
    ] = None,
    levels: Annotated[int, option(_TEXT, "How many sources --difficulty makes.", True)] = 3,
    model: Annotated[
        str | None, option(_MODEL, "A name on the Hugging Face hub, or a folder.", "a small model of bytes")
    ] = None,
    lora: Annotated[int | None, option(_MODEL, "LoRA's rank.", "train all the weights")] = None,
    dtype: Annotated[str, option(_MODEL, "float32 or bfloat16.", True)] = "float32",
    remat: Annotated[
        bool, typer.Option("--remat", help="Use less memory and more time.", rich_help_panel=_MODEL)
    ] = False,
    micro_batch: Annotated[
        int | None, option(_MODEL, "Accumulate gradients over so many rows at a time.")
    ] = None,
    context: Annotated[int | None, option(_TRAINING, "The tokens in a row.", _BY_MODEL)] = None,
    batch_size: Annotated[int | None, option(_TRAINING, "The rows in an update.", _BY_MODEL)] = None,
    steps: Annotated[int | None, option(_TRAINING, "The updates in each stage.", _BY_MODEL)] = None,
    learning_rate: Annotated[
        float | None, option(_TRAINING, "Adam's peak rate, before tuning.", _BY_MODEL)
    ] = None,
    mu: Annotated[str, option(_TRAINING, "The anchor's strength, or 'search'.", True)] = "0",
    order: Annotated[
        bool,
        typer.Option(
            "--order", help="Judge the files in your order, with no search.", rich_help_panel=_SEARCH
        ),
    ] = False,
    stages: Annotated[int | None, option(_SEARCH, "Their number.", "3")] = None,
    budget: Annotated[int | None, option(_SEARCH, "In training runs.", _BY_MODEL)] = None,
    max_repeats: Annotated[float | None, option(_SEARCH, "How often a row may be drawn.", "no limit")] = None,
    seed: Annotated[int, option(_SEARCH, "Decides the search and the tuned model.", True)] = 0,
    judge: Annotated[
        bool,
        typer.Option(help="Judge the schedule against its controls. It comes last.", rich_help_panel=_SEARCH),
    ] = True,
    seeds: Annotated[int, option(_SEARCH, "The runs of each arm that judging tests.", True)] = 3,
    out: Annotated[
        Path, option(OUTPUT, "The folder for the results. The same command resumes there.", True)
    ] = Path("found"),
    as_json: AsJson = False,
    force: Force = False,
    encoding: Encoding = None,
) -> None:
    """Which texts to train on, how much, and in what order? Search, train the model, and judge it."""
    given = locals()
    with plain_errors():
        from cl_theory._cli.language import Settings, fine_tune  # It loads JAX.

        fine_tune(Settings(**given))
