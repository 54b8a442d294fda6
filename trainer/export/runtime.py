"""An exported model in ONNX Runtime."""

import numpy as np
import onnxruntime

from trainer.export.onnx_folder import INPUT, OUTPUTS
from trainer.host import machine

# On a CPU a larger batch is hardly faster, and the runtime keeps the memory of its largest.
PIXELS_IN_A_BATCH, LARGEST_BATCH = 4 * 224 * 224, 128
ERRORS_ONLY = 3


class Runtime:
    def __init__(self, graph: bytes, image_size: int, threads: int = 0) -> None:
        self.batch_size = max(1, min(LARGEST_BATCH, PIXELS_IN_A_BATCH // image_size**2))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or machine.thread_count()  # it would count the host's cores
        options.log_severity_level = ERRORS_ONLY
        options.enable_mem_pattern = False  # which plans anew for each batch size
        options.add_session_config_entry("session.force_spinning_stop", "1")  # decoding needs the cores too
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._session.disable_fallback()
        self._session._model_bytes = None  # kept only for that fallback

    def outputs(self, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """uint8 N x H x W x 3 in; probabilities and features out."""
        probabilities, features = self._session.run(OUTPUTS, {INPUT: np.ascontiguousarray(squares)})
        return probabilities.astype(float), features
