"""What the user asked for, and the checks that need no heavy import."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trtquant import writing
from trtquant.cli import calibration
from trtquant.cli.input_spec import InputSpec
from trtquant.cli.recipe_table import CALIBRATING
from trtquant.engine import storage
from trtquant.errors import InputError
from trtquant.options import Keywords, Options
from trtquant.paths import expanded
from trtquant.target import Target

SourceKind = Literal["engine", "huggingface", "function", "program", "weights"]

_SOURCES = "SOURCE is a Hugging Face directory or id, file.py:function, module:function or a .pt2 file."
_FILE_SUFFIXES = (".py", ".pt2", ".pt", ".pth", ".bin", ".safetensors", ".gguf", ".onnx", ".json", ".plan")


@dataclass(frozen=True)
class Job:
    """Plain data, so that it can go to the child process as JSON."""

    source: str
    command: Literal["build", "inspect", "check", "onnx"] = "inspect"
    output: str | None = None
    """Where to save the engine or the ONNX file."""
    target: str | None = None
    quantize: str | None = None
    weights: str | None = None
    prefix: str | None = None
    calibration: str | None = None
    """The text itself, since a pipe can be read only once."""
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
    def kind(self) -> SourceKind:
        path = self.path
        shows_engine = self.command == "inspect" and (path / storage.MANIFEST).is_file()
        if (path / "config.json").is_file() and not shows_engine:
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
        options = Options(**self.options)
        if self.target is not None:
            options.check_target(Target.parse(self.target))
        kind, specs = self.kind, self.specs
        given = {"--quantize": self.quantize, "--weights": self.weights, "--input": specs}
        given |= {"--requantize": options.requantize, "--quantize-embeddings": options.quantize_embeddings}
        if kind != "weights":
            given["--dtype"] = self.dtype
        elif self.command != "inspect":
            raise InputError(
                f"{self.path} has weights but no model. Give the model as SOURCE, such as file.py:function, "
                "and this file with --weights."
            )
        if kind == "engine":
            given |= {
                "--target": self.target,
                "--prefer": None if options.prefer == "size" else options.prefer,
            }
            if self.command != "inspect":
                rest = ", and this directory with --engine" if self.command == "check" else ""
                raise InputError(f"{self.path} is a built engine. Give the model that it came from{rest}.")
        if kind in ("engine", "program", "weights") and (
            flags := [flag for flag, value in given.items() if value]
        ):
            raise InputError(f"{flags[0]} cannot change {self.path}, where that is fixed. Leave it out.")
        if kind == "program" and not self.trust:
            raise InputError(f"loading {self.path} can run code. If you trust the file, add --trust.")
        if self.weights is not None and not (self.weights and expanded(self.weights).exists()):
            raise InputError(
                f"{self.weights or 'an empty name'} does not exist. Give --weights a safetensors file."
            )
        if self.prefix is not None and self.weights is None:
            raise InputError("--prefix is only for --weights. Leave it out.")
        if self.calibration is not None and (self.quantize not in CALIBRATING or kind != "huggingface"):
            raise InputError(
                f"--calibration is only for a Hugging Face model with --quantize {', '.join(CALIBRATING)}. "
                "Leave it out."
            )
        if self.samples is not None and not (self.samples and expanded(self.samples).is_file()):
            raise InputError(
                f"{self.samples or 'an empty name'} is no file. Give --inputs a safetensors or npz file."
            )
        if self.engine is not None:
            storage.load(expanded(self.engine))
        if self.command == "onnx":
            writing.destination(self.output)
        elif self.output is not None:
            storage.check_destination(expanded(self.output))
