"""The reference networks in OpenVINO, set up for the most images a second."""

import sys
import time
import warnings

import torch

from benchmarks.reference import Normalised, Reference
from pipeline.specs import SPECS


def import_openvino():
    """OpenVINO reports its use as soon as it is imported, unless its telemetry package cannot be imported."""
    sys.modules["openvino_telemetry"] = None  # this makes every import of it fail
    import openvino
    from openvino.tools.ovc import telemetry_stub, telemetry_utils

    if telemetry_utils.tm is not telemetry_stub:
        raise RuntimeError("OpenVINO has loaded its telemetry. Import it only through import_openvino().")
    return openvino


class OpenVinoNetwork:
    """Static shapes, one stream for each core, and bfloat16 where the CPU has it."""

    def __init__(self, name, weights=None, batch=1):
        openvino = import_openvino()
        side = SPECS[name].side
        self.batch = batch
        example = torch.zeros(batch, side, side, 3, dtype=torch.uint8)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # the tracer warns of every `if`
            network = Normalised(Reference(name, weights))
            model = openvino.convert_model(network, example_input=example, input=list(example.shape))
        core = openvino.Core()
        native = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.precision = "bfloat16" if native else "float32"
        settings = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "bf16" if native else "f32"}
        settings["NUM_STREAMS"] = str(core.get_property("CPU", "RANGE_FOR_STREAMS")[1])
        self.model = core.compile_model(model, "CPU", settings)
        self._requests = openvino.AsyncInferQueue(self.model)

    def seconds(self, pictures):
        """How long these take. They are uint8 (n, side, side, 3), and n is a multiple of the batch."""
        started = time.perf_counter()
        for batch in pictures.split(self.batch):
            self._requests.start_async(batch.numpy(), share_inputs=True)
        self._requests.wait_all()
        return time.perf_counter() - started
