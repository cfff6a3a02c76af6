"""Triton's settings, its model repository and its command line."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from labctl.engines.base_settings import SlotSettings
from labctl.engines.engine import Settings
from labctl.engines.launcher import DeviceUse, Launcher
from labctl.engines.triton import triton_install
from labctl.engines.triton.triton_api import triton_name
from labctl.files.atomic import write
from labctl.models import hub, lora
from labctl.models.architecture import context_of
from labctl.serving.server import Server
from labctl.spec.target import EngineOptions
from labctl.spec.value_types import Choice
from labctl.workload.tokenizer import Tokenizer

_INPUTS = {
    "max_new_tokens": "INT32", "max_length": "INT32", "temperature": "FP32", "do_sample": "BOOL", "top_k": "INT32",
    "top_p": "FP32", "repetition_penalty": "FP32", "ignore_eos": "BOOL", "seed": "INT64", "stream": "BOOL",
}  # fmt: skip
_OUTPUTS = {"text_output": "STRING", "input_tokens": "INT32", "output_tokens": "INT32", "finish_reason": "STRING"}


class TritonSettings(SlotSettings):
    quantization: Choice[Literal["int4", "int8"]] | None = None
    dtype: Choice[Literal["auto", "float32", "float16", "bfloat16"]] = "auto"


class TritonLauncher(Launcher):
    def __init__(
        self, spec: EngineOptions, model: lora.ModelWithAdapter, say: Callable[[str], None], settings: Settings
    ) -> None:
        super().__init__(spec, model, say)
        self._folders = folders = model.folders(Tokenizer.named(spec.tokenizer).folder if spec.tokenizer else None)
        self.config = hub.config_in(Path(folders.base))
        self.context_tokens = settings.get("max_model_len") or context_of(self.config)
        self.tokenizer = Tokenizer.from_model_folder(spec.model[0], Path(folders.tokenizer), spec.request_kind)
        self._program, self.environment = triton_install.on_this_machine(bool(self.gpu_count), say)

    def command(self, settings: Settings, port: int, scratch: Path) -> list[str]:
        self.model.fetch_weights()
        write_repository(scratch / "repository", self.spec, self._folders, settings)
        return [*self._program, *arguments(scratch / "repository", "127.0.0.1", port)]

    def describe(self, server: Server, log: Path) -> DeviceUse:
        server.context_tokens = server.settings["max_model_len"]
        weights_mib, device = loaded_weights(log.read_text(errors="replace")) or (None, "cpu")
        use = super().describe(server, log) if device == "cuda" else DeviceUse()
        return use._replace(weights_mib=weights_mib)


def write_repository(repository: Path, spec: EngineOptions, folders: lora.ModelFolders, settings: Settings) -> None:
    parameters = {
        **settings,
        "base_model_path": folders.base,
        "is_adapter_model": json.dumps(bool(folders.adapter)),
        "adapter_model_path": folders.adapter or "",
        "tokenizer_path": folders.tokenizer,
        "quantization": settings.get("quantization", ""),
        "trust_remote_code": json.dumps(spec.trusts_remote_code),
    }
    lines = [
        'backend: "python"',
        "max_batch_size: 0",
        "model_transaction_policy {decoupled: true}",
        "instance_group {count: 1, kind: KIND_MODEL}",
        'input {name: "text_input", data_type: TYPE_STRING, dims: [1]}',
    ]
    for name, kind in _INPUTS.items():
        lines.append(f'input {{name: "{name}", data_type: TYPE_{kind}, dims: [1], optional: true}}')
    for name, kind in _OUTPUTS.items():
        lines.append(f'output {{name: "{name}", data_type: TYPE_{kind}, dims: [1]}}')
    for name, value in parameters.items():
        quoted = json.dumps(str(value), ensure_ascii=False)
        lines.append(f'parameters {{key: "{name}", value {{string_value: {quoted}}}}}')
    folder = repository / triton_name(spec.model[0])
    write(folder / "config.pbtxt", "\n".join([*lines, ""]))
    code = Path(__file__).with_name("triton_model")
    shutil.copytree(code, folder / "1", ignore=shutil.ignore_patterns("__*"), dirs_exist_ok=True)


def arguments(repository: Path, address: str, port: int) -> list[str]:
    """By default Triton would also open gRPC and metrics, on every address."""
    listening = [f"--http-address={address}", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
    return [f"--model-repository={repository}", *listening, "--disable-auto-complete-config", "--exit-timeout-secs=1"]


def loaded_weights(log: str) -> tuple[float, str] | None:
    """The size of the weights in MiB and the kind of device that holds them, from the record that the model logs."""
    records = re.findall(r"labctl_weights mib=([\d.]+) device=(\w+)", log)
    return (float(records[-1][0]), records[-1][1]) if records else None
