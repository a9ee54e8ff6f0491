"""`fedsim export`: a run's model as an ONNX file. It needs the extra called onnx."""

import os
from importlib.util import find_spec
from pathlib import Path

from fedsim.errors import InputError, RunError, cannot_write
from fedsim.files import create
from fedsim.results.run import Run

__all__ = ["export_onnx"]


def export_onnx(run: Run, out: Path, client: str | None, run_code: bool) -> list[str]:
    """Returns lines that describe the file's inputs and output."""
    if os.path.lexists(out):
        raise InputError(f"{out} exists already. Remove it, or choose another --out.")
    if not out.parent.is_dir():
        raise InputError(f"--out: there is no folder {out.parent}.")
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError(
            "Exporting needs fedsim's extra called onnx: pip install onnx onnxruntime onnxscript"
        )
    from fedsim.results.export.graph import build

    exported = build(run, client, run_code)
    try:
        create(out, exported.SerializeToString())
    except OSError as error:
        raise RunError(cannot_write(error, out)) from error
    return exported.doc_string.splitlines()
