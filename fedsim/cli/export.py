"""`fedsim export`."""

from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.common import say, stopping_on_ctrl_c
from fedsim.cli.predict import Client, Folder, RunCode
from fedsim.terminal import showing_notices

OutFile = Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")]


def export(folder: Folder, out: OutFile, client: Client = None, run_code: RunCode = False) -> None:
    """Write a run's model as ONNX, with a table's preprocessing inside."""
    from fedsim.results.export import export_onnx
    from fedsim.results.run import load_run

    with showing_notices(), stopping_on_ctrl_c():
        described = export_onnx(load_run(folder), out.expanduser(), client, run_code)
    say("\n".join([f"Wrote {out}, and checked it with onnxruntime.", *described]))
