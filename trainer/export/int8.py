"""A graph with 8-bit weights."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from trainer.export.onnx_folder import INPUT
from trainer.host.temporary import TemporaryFolder


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._inputs = ({INPUT: np.ascontiguousarray(squares)} for squares in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def quantised(graph: bytes, samples: Iterable[np.ndarray]) -> bytes:
    """The graph in int8. Convolutions get fixed ranges from the samples, and a transformer's are found for each input."""
    kinds = [node.op_type for node in onnx.load_from_string(graph).graph.node]
    # Seven bits, because CPUs without VNNI overflow on eight.
    options = {"per_channel": True, "reduce_range": True}
    with TemporaryFolder() as folder:
        source, target = Path(folder, "source.onnx"), Path(folder, "target.onnx")
        source.write_bytes(graph)
        quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
        if kinds.count("Conv") > kinds.count("MatMul"):
            quantization.quantize_static(
                source,
                target,
                _Samples(samples),
                op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool"],
                activation_type=quantization.QuantType.QUInt8,
                **options,
            )
        else:
            quantization.quantize_dynamic(source, target, op_types_to_quantize=["MatMul"], **options)
        return target.read_bytes()
