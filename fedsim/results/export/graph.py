"""Tracing a model, joining a table's encoding to it, and checking the result against torch."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

import fedsim
from fedsim.data.federation import Target
from fedsim.data.tables.features import encode
from fedsim.data.tables.schema import Feature, read_schema
from fedsim.data.tables.settings import TableSettings
from fedsim.errors import InputError, describe, listed
from fedsim.evaluation.calling import convention_of
from fedsim.inputs import Inputs, cloned, input_tensors
from fedsim.results import inference
from fedsim.results.export import columns
from fedsim.results.export.columns import BATCH
from fedsim.results.run import Run
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)

FORMAT = 1

_OPSET = 18
_MOST_BYTES = 2**31 - 2**24  # of weights, in a protocol buffer of 2 GiB
_CURE = "Use fedsim predict, or fedsim.load_run(path).model() from Python."
_OWN = "fedsim/"  # before the names inside the graph, which must differ from those of columns


class _Served(nn.Module):
    """Gives what `fedsim predict` prints: probabilities, or numbers in their own units."""

    def __init__(self, model: nn.Module, target: Target, keys: list[str] | None) -> None:
        super().__init__()
        self.model, self.target, self.keys = model, target, keys
        self.squeezes = any(convention_of(each).axes for each in model.modules())

    def forward(self, *tensors: Tensor) -> Tensor:
        if self.squeezes:  # which would take the batch's axis from a lone row, so it gets company
            tensors = tuple(torch.cat([tensor, tensor[:1]]) for tensor in tensors)
        x = dict(zip(self.keys, tensors, strict=True)) if self.keys else tensors[0]
        outputs, target = self.model(cloned(x)), self.target
        outputs = outputs[:-1] if self.squeezes else outputs
        if target.kind == "number":
            return outputs.reshape(-1, target.outputs).double() * target.scale + target.shift
        return outputs if target.kind == "image" else inference.probabilities(outputs, target)


def build(run: Run, client: str | None, run_code: bool) -> onnx.ModelProto:
    inference.refuse_normalized(run)
    target, shape = inference.target_of(run), run.summary["input_shape"]
    model = _in_float32(inference.chosen_model(run, client, run_code))
    keys = list(shape) if isinstance(shape, dict) else None
    shapes = shape if keys else {"x": shape}
    types = _input_types(model, shapes, keys, target)
    served = _Served(model, target, keys).eval()
    features = None
    if (file := run.path / "schema.json").exists():
        features = read_schema(file).features
    names = [feature.name for feature in features] if features else list(shapes)
    output = "prediction" if target.kind in ("number", "image") else "probabilities"
    while output in names:
        output += "_"
    exported = _traced(served, shapes, types, output)

    if features:
        keys_read = {"missing", "decimal", "day_first"} & run.settings["data"].keys()
        settings = TableSettings(**{key: run.settings["data"][key] for key in keys_read})
        _put_in_front(columns.Encoder(features, settings, f"{_OWN}x"), exported)
        trials = [_made_up_columns(features, settings, rows) for rows in (1, 50)]
    else:
        _name_inputs(names, exported)
        arrays = (_made_up(shapes, types, *sizes) for sizes in ((1, 3), (5, 7)))
        trials = [({key: t.numpy() for key, t in x.items()}, input_tensors(x)) for x in arrays]
    _describe(exported, run, target, features)
    _check(exported, served, trials)
    return exported


def _in_float32(model: nn.Module) -> nn.Module:
    if inference.writes_sequences(model):
        raise InputError(f"The model writes sequences, in a loop that no graph holds. {_CURE}")
    tensors = [*model.parameters(), *model.buffers()]
    if (size := 4 * sum(map(Tensor.numel, tensors))) > _MOST_BYTES:
        raise InputError(f"The model takes {size / 2**30:.1f} GiB, and an ONNX file 2. {_CURE}")
    if any(t.is_floating_point() and t.dtype != torch.float32 for t in tensors):
        logger.info("The weights are exported as float32, which every runtime has.")
    return model.float()


def _made_up(
    shapes: dict[str, list[int]], types: dict[str, torch.dtype], rows: int, length: int
) -> dict[str, Tensor]:
    """`length` is that of texts. Whole numbers are 0 or 1, which every embedding and mask takes."""
    generator, x = torch.Generator().manual_seed(rows), {}
    for key, shape in shapes.items():
        values = torch.rand(rows, *(length if n < 0 else n for n in shape), generator=generator)
        if types[key] == torch.int64 and shape:
            values[:, 0] = 1  # or a mask might hide a whole row
        x[key] = values if types[key].is_floating_point else values.round().to(types[key])
    return x


@torch.no_grad()
def _input_types(
    model: nn.Module, shapes: dict[str, list[int]], keys: list[str] | None, target: Target
) -> dict[str, torch.dtype]:
    """A run does not record them. This also adapts the model."""
    by_name = {k: torch.int64 if k.endswith(("ids", "mask")) else torch.float32 for k in shapes}
    errors = []
    for types in by_name, *(dict.fromkeys(shapes, t) for t in (torch.int64, torch.float32)):
        named = _made_up(shapes, types, 2, 4)
        x: Inputs = named if keys else named["x"]
        try:
            inference.adapt_to(model, x, None, target)
            model(x)
            return types
        except Exception as error:
            errors.append(error)
    raise InputError(
        f"The model fails on made-up inputs of float32 and of int64: "
        f"{describe_located(errors[0])}. Convert them to its types in its forward."
    )


def _traced(
    served: _Served, shapes: dict[str, list[int]], types: dict[str, torch.dtype], output: str
) -> onnx.ModelProto:
    axes = [
        {0: BATCH} | {at: "length" for at, size in enumerate(shape, 1) if size < 0}
        for shape in shapes.values()
    ]
    try:
        with _quietly():
            program = torch.onnx.export(
                served,
                tuple(_made_up(shapes, types, 3, 4).values()),
                input_names=list(shapes),
                output_names=["output"],
                dynamic_shapes=(tuple(axes),),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause = describe_located(error.__cause__ or error)
        raise InputError(
            f"torch cannot put the model in a graph: {cause}. Its forward may not branch on a "
            f"tensor's values, or use layers that ONNX lacks. {_CURE}"
        ) from error
    assert program is not None
    exported = onnx.compose.add_prefix(program.model_proto, _OWN)
    graph = exported.graph
    for part in graph, *graph.node, *graph.input, *graph.output, *graph.value_info:
        del part.metadata_props[:]  # torch's notes quote the model's source, and its paths
    graph.node.append(onnx.helper.make_node("Identity", [graph.output[0].name], [output]))
    graph.output[0].name = output
    return exported


@contextmanager
def _quietly() -> Iterator[None]:
    """torch's exporter tells of its own workings, and prints the graph so far if it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)


def _put_in_front(encoder: columns.Encoder, exported: onnx.ModelProto) -> None:
    _prepend(encoder.nodes, exported.graph)
    del exported.graph.input[:]
    exported.graph.input.extend(encoder.inputs)
    exported.opset_import.append(columns.ML_OPSET)


def _name_inputs(names: list[str], exported: onnx.ModelProto) -> None:
    pairs = list(zip(names, exported.graph.input, strict=True))
    _prepend([onnx.helper.make_node("Identity", [n], [i.name]) for n, i in pairs], exported.graph)
    for name, each in pairs:
        each.name = name


def _prepend(nodes: list[onnx.NodeProto], graph: onnx.GraphProto) -> None:
    for node in reversed(nodes):
        graph.node.insert(0, node)


Trial = tuple[dict[str, np.ndarray], list[Tensor]]  # what the file is given, and what the model is


def _made_up_columns(features: list[Feature], settings: TableSettings, rows: int) -> Trial:
    """With gaps, unknown categories and values far out."""
    rng, raw = np.random.default_rng(rows), {}
    for feature in features:
        if feature.categories:
            words = [*feature.categories, *columns.spellings(feature, settings), "never seen"]
            raw[feature.name] = rng.choice(np.array(words, dtype=object), rows)
        else:
            gaps = rng.choice([np.nan, *columns.missing_numbers(feature, settings)], rows)
            numbers = rng.normal(feature.shift, 3 * feature.scale, rows)
            raw[feature.name] = np.where(rng.random(rows) < 0.2, gaps, numbers)
    cells = {}
    for feature in features:
        codes = [] if feature.categories else columns.missing_numbers(feature, settings)
        reading = settings.model_copy(update={"missing": codes}) if codes else settings
        cells[feature.name] = columns.as_read(feature, raw[feature.name], reading)
    return raw, [encode(cells, features, "made-up rows")]


def _describe(
    exported: onnx.ModelProto, run: Run, target: Target, features: list[Feature] | None
) -> None:
    facts: dict[str, Any] = {"fedsim_format": FORMAT, "kind": target.kind}
    if features:
        kinds = {
            "number": "Numbers, as float64 with NaN for a gap",
            "date": "Dates, as float64 days since 1970-01-01 with NaN for a gap",
            "category": 'Categories, as strings with "" for a gap',
        }
        named = {kind: [f.name for f in features if f.type == kind] for kind in kinds}
        lines = ["Inputs: a vector for each column, with its values as they are in the table."]
        lines += [
            f"  {kinds[kind]}: {listed(names, 30)}." for kind, names in named.items() if names
        ]
        facts["columns"] = {f.name: f.categories or f.type for f in features}
    else:
        lines = [f"Input {_form(each)}." for each in exported.graph.input]
        if isinstance(shape := run.summary["input_shape"], list) and len(shape) == 3:
            lines.append("  Give an image of bytes with its channels first, and divided by 255.")
        if size := run.settings["data"].get("image_size"):
            lines.append(
                f"  Scale and cut it to {size}x{size} first, as Pillow's ImageOps.fit does."
            )
    lines.append(f"Output {_form(exported.graph.output[0])}.")
    if target.classes or target.kind == "labels":
        facts["classes"] = inference.label_names(target)
        if target.kind in ("class", "labels"):
            lines.append(f"  Its columns are {listed(facts['classes'], 30)}.")
    exported.doc_string = "\n".join(lines)
    exported.producer_name, exported.producer_version = "fedsim", fedsim.__version__
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in facts.items()}
    onnx.helper.set_model_props(exported, texts)


def _form(value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    sizes = ", ".join(str(size.dim_param or size.dim_value) for size in tensor.shape.dim)
    return f"{value.name!r}: {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} [{sizes}]"


@torch.no_grad()
def _check(exported: onnx.ModelProto, served: _Served, trials: list[Trial]) -> None:
    """On other batch sizes than the one that was traced, which a model may have baked in."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        onnx.checker.check_model(content := exported.SerializeToString())
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        results = [session.run(None, given)[0] for given, _ in trials]
    except Exception as error:  # onnxruntime's errors share no other base
        raise InputError(
            f"onnxruntime cannot run the model's graph: {describe(error)}. Does its forward work "
            f"for any number of rows? {_CURE}"
        ) from error
    for found, (_, tensors) in zip(results, trials, strict=True):
        expected = served(*tensors).numpy()
        room = 1e-3 * (abs(served.target.scale) + np.ptp(expected))
        if found.shape != expected.shape or not np.allclose(found, expected, 0, room):
            raise InputError(
                "The model's graph gives other results than the model. Does its forward draw "
                f"random numbers, or keep something between calls? {_CURE}"
            )
