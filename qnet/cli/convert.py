"""`qnet convert`: from a checkpoint, a BMXNet model or an older file to a `.qnet` file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from qnet.cli.options import Imports
from qnet.errors import ArgumentError

_BMXNET = "For BMXNet models"


def _bmxnet_option(text: str) -> object:
    return typer.Option(help=text, rich_help_panel=_BMXNET)


def run(
    source: Annotated[
        Path, typer.Argument(help="A checkpoint, a BMXNet .params file, or an older .qnet file.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .qnet file to write.")],
    data: Annotated[
        str | None, typer.Option(help="A data set on which to compare the two models' answers.")
    ] = None,
    imports: Imports = None,
    input_shape: Annotated[str | None, _bmxnet_option("C,H,W, such as 3,224,224.")] = None,
    mean: Annotated[str | None, _bmxnet_option("R,G,B on the 0-255 scale. Default: 0.")] = None,
    std: Annotated[str | None, _bmxnet_option("R,G,B on the 0-255 scale. Default: 1.")] = None,
    resize: Annotated[int | None, _bmxnet_option("The shorter side before the crop.")] = None,
    labels: Annotated[Path | None, _bmxnet_option("A text file with a class name a line.")] = None,
) -> None:
    """Pack a checkpoint or a BMXNet model into a .qnet file, and verify it."""
    import numpy as np

    from qnet.checkpoint import Checkpoint
    from qnet.cli.held_out import held_out
    from qnet.convert import export
    from qnet.convert.bmxnet import is_params, read_bmxnet
    from qnet.convert.bmxnet.interface import describe_input, read_labels
    from qnet.convert.exporting import check_output
    from qnet.data import open_dataset
    from qnet.files import write_bytes
    from qnet.graph.file import FORMAT_VERSION, is_packed, read_graph, serialize
    from qnet.plugins import import_modules
    from qnet.text import plain

    check_output(output)
    has_options = any(option is not None for option in (input_shape, mean, std, resize, labels))
    if is_packed(source):
        if has_options or data is not None:
            raise ArgumentError(
                "a .qnet file is rewritten as it is, and takes only -o. `qnet eval` measures it"
            )
        write_bytes(output, serialize(read_graph(source)))
        print(f"Wrote {plain(str(output))}, in format {FORMAT_VERSION}")
        return
    if is_params(source):
        shape, preprocess = describe_input(input_shape, mean, std, resize)
        model, classes = read_bmxnet(source, shape), read_labels(labels) if labels else None
    else:
        checkpoint = Checkpoint.load(source)
        if has_options:
            raise ArgumentError("a checkpoint has its own input shape, preprocessing and labels")
        model = checkpoint.model(import_modules(imports or ()))
        preprocess, classes = checkpoint.preprocess, checkpoint.classes
        shape = checkpoint.input_shape
    samples: Any = data
    remark = ""
    if data is not None and preprocess is not None and not is_params(source):
        dataset = open_dataset(data)
        samples, _, remark = held_out(dataset.split_for(classes), dataset.evaluation_name, source)
    print(export(model, np.zeros((1, *shape), np.float32), output, preprocess, classes, samples))
    if remark:
        print(remark)
