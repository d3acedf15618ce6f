"""What the user asked for, and the checks that need no heavy import."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trtquant import writing
from trtquant.cli import calibration
from trtquant.cli.input_spec import InputSpec
from trtquant.cli.recipe_table import CALIBRATING
from trtquant.engine import storage
from trtquant.errors import InputError
from trtquant.options import ENGINE_ONLY, SIZES, Keywords, Options
from trtquant.paths import expanded
from trtquant.target import Target

SourceKind = Literal["engine", "huggingface", "function", "program", "weights"]

_SOURCES = (
    "SOURCE is a Hugging Face directory or id, .safetensors, file.py:function, module:function or .pt2."
)
_FILE_SUFFIXES = (".py", ".pt2", ".pt", ".pth", ".bin", ".safetensors", ".gguf", ".onnx", ".json", ".plan")


@dataclass(frozen=True)
class Job:
    """Plain data, so that it can go to the child process as JSON."""

    source: str
    command: Literal["build", "inspect", "check", "onnx", "generate", "bench", "doctor"] = "inspect"
    output: str | None = None
    """Where to save the engine or the ONNX file."""
    target: str | None = None
    quantize: str | None = None
    weights: str | None = None
    prefix: str | None = None
    ignore: list[str] | None = None
    calibration: str | None = None
    """The text itself, since a pipe can be read only once."""
    calibration_samples: str | None = None
    inputs: tuple[str, ...] = ()
    dtype: str | None = None
    trust: bool = False
    verbose: bool = False
    engine: str | None = None
    samples: str | None = None
    limits: dict[str, float] = field(default_factory=dict)
    reference: Literal["auto", "eager", "dequantized", "reader"] = "auto"
    logits: bool = False
    options: Keywords = field(default_factory=Keywords)
    arguments: list[str] | None = None
    """SOURCE and its options again as words, for the commands in a message."""
    bench: dict[str, Any] = field(default_factory=dict)
    simulate: bool = False
    self_check: bool = True
    generation: dict[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return expanded(self.source)

    @property
    def specs(self) -> list[InputSpec]:
        return [InputSpec.parse(text) for text in self.inputs]

    @property
    def calibration_text(self) -> str:
        return self.calibration or calibration.read_text(None)

    @property
    def _is_engine_alone(self) -> bool:
        """bench with no model to compare with."""
        return self.command == "bench" and self.source == self.engine

    @property
    def kind(self) -> SourceKind:
        path = self.path
        if self._is_engine_alone:
            return "engine"
        takes_engine = self.command in ("inspect", "generate") and not self.simulate
        is_model = (path / "config.json").is_file() or (path / "model_index.json").is_file()
        if is_model and not (takes_engine and (path / storage.MANIFEST).is_file()):
            return "huggingface"
        if (path / storage.MANIFEST).is_file():
            return "engine"
        if path.is_dir():
            raise InputError(f"{path} holds neither config.json nor {storage.MANIFEST}. {_SOURCES}")
        if path.is_file():
            if path.name.lower().endswith((".safetensors", ".sft", ".safetensors.index.json")):
                return "weights"
            if path.suffix != ".pt2":
                raise InputError(f"{path} is not a file that trtquant can build from. {_SOURCES}")
            return "program"
        place, colon, function = self.source.rpartition(":")
        if colon and function.isidentifier():
            if place.endswith(".py") and not expanded(place).is_file():
                raise InputError(f"{place} does not exist. {_SOURCES}")
            return "function"
        is_hub_id = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.source) and path.suffix not in _FILE_SUFFIXES
        if not is_hub_id:
            raise InputError(f"{self.source or 'an empty name'} does not exist. {_SOURCES}")
        return "huggingface"

    @property
    def needs_no_codes(self) -> bool:
        """Whether the layers' shapes and scales are enough, so that a large file can be skimmed."""
        return self.command == "inspect" and not Options(**self.options).changes_weights

    def check(self) -> None:
        options, kind = Options(**self.options), self.kind
        if self._is_engine_alone:
            self._check_files()
            return
        if self.target is not None:
            options.check_target(Target.parse(self.target))
        if self.specs:
            options.refuse([*SIZES, "kv_cache"], "sets the inputs itself. Leave out either it or --input.")
        if self.command in ("onnx", "check"):
            only_built = ENGINE_ONLY if self.command == "onnx" else ["kv_cache"]
            options.refuse(only_built, f"is for build and generate. Leave it out of {self.command}.")
        if self.command == "bench" and kind == "program":
            raise InputError("an exported program is not eager. Give --source the model itself.")
        if kind == "engine" and (self.command not in ("inspect", "generate") or self.simulate):
            rest = ", and this directory with --engine" if self.command == "check" else ""
            rest = ", since only a GPU can run a plan" if self.simulate else rest
            raise InputError(f"{self.path} is a built engine. Give the model that it came from{rest}.")
        if self.generation.get("lora") and kind != "engine" and options.lora_rank is None:
            raise InputError("--lora needs an engine that takes adapters. Add --lora-rank with their rank.")
        self._refuse_fixed(options)
        self._check_files()

    def _refuse_fixed(self, options: Options) -> None:
        if (kind := self.kind) not in ("engine", "program", "weights"):
            return
        given: dict[str, object] = {"weights": self.weights}
        if kind != "weights":
            given |= {"quantize": self.quantize, "input": self.inputs, "dtype": self.dtype}
            given |= dict.fromkeys(
                options.given("requantize", "quantize_embeddings", *SIZES, *ENGINE_ONLY), True
            )
        if kind == "engine":
            given |= {"target": self.target, "prefer": options.prefer != "size"}
        if flags := [name.replace("_", "-") for name, value in given.items() if value]:
            raise InputError(f"--{flags[0]} cannot change {self.path}, where that is fixed. Leave it out.")

    def _check_files(self) -> None:
        kind = self.kind
        if kind == "program" and not self.trust:
            raise InputError(f"loading {self.path} can run code. If you trust the file, add --trust.")
        if self.weights is not None and not (self.weights and expanded(self.weights).exists()):
            raise InputError(
                f"{self.weights or 'an empty name'} does not exist. Give --weights a safetensors file."
            )
        if self.prefix is not None and self.weights is None and kind != "weights":
            raise InputError("--prefix is only for --weights, or a SOURCE of one file. Leave it out.")
        if self.ignore and self.weights is None and kind not in ("weights", "huggingface"):
            raise InputError(
                "--ignore is only for --weights, or a SOURCE that is a checkpoint. Leave it out."
            )
        if self.calibration is not None and (self.quantize not in CALIBRATING or kind != "huggingface"):
            raise InputError(
                f"--calibration is only for a Hugging Face model with --quantize {', '.join(CALIBRATING)}. "
                "Leave it out."
            )
        if self.calibration_samples is not None and self.quantize not in CALIBRATING:
            raise InputError(f"--calibration is only for --quantize {', '.join(CALIBRATING)}. Leave it out.")
        for flag, name in (("--inputs", self.samples), ("--calibration", self.calibration_samples)):
            if name is not None and not (name and expanded(name).is_file()):
                raise InputError(
                    f"{name or 'an empty name'} is no file. Give {flag} a safetensors or npz file."
                )
        if absent := [
            name for name in self.generation.get("lora", ()) if not (name and expanded(name).exists())
        ]:
            raise InputError(
                f"{absent[0] or 'an empty name'} does not exist. Give --lora a file or a directory."
            )
        if self.engine is not None:
            storage.load(expanded(self.engine))
        if self.command == "onnx":
            writing.destination(self.output)
        elif self.output is not None:
            storage.check_destination(expanded(self.output))
