"""Triton's side of the model: tensors in and out. It is decoupled, so `execute` only hands requests to the batch."""

import json
import os
from typing import Any

import generation
import loading
import numpy as np
import triton_python_backend_utils as backend

_FINAL = backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        parameters = {name: each["string_value"] for name, each in config["parameters"].items()}
        model, tokenizer = loading.load(parameters)
        print(f"labctl_weights mib={model.get_memory_footprint() / 2**20:.1f} device={model.device.type}", flush=True)
        # If the batch's thread died, no request would be answered, and Triton would still report that it is ready.
        self._generator = generation.Generator(model, tokenizer, parameters, lambda: os.kill(os.getppid(), 15))

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._submit(request, request.get_response_sender())

    def finalize(self) -> None:
        self._generator.stop()

    def _submit(self, request: Any, sender: Any) -> None:
        def send(outputs: dict[str, Any], last: bool) -> None:
            tensors = [
                backend.Tensor(
                    name, np.array([value.encode()], object) if isinstance(value, str) else np.array([value], np.int32)
                )
                for name, value in outputs.items()
            ]
            sender.send(backend.InferenceResponse(tensors), flags=_FINAL if last else 0)

        def fail(message: str, code: int = backend.TritonError.INTERNAL) -> None:
            sender.send(backend.InferenceResponse(error=backend.TritonError(message, code)), flags=_FINAL)

        try:
            given = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
            given["text_input"] = given["text_input"].decode()
            self._generator.submit(given, send=send, fail=fail, is_cancelled=sender.is_cancelled)
        except ValueError as error:
            fail(str(error), backend.TritonError.INVALID_ARG)
        except Exception as error:  # It must not fail the other requests that came with this one.
            fail(repr(error))
