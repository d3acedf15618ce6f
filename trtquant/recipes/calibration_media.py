"""Decodes a folder's pictures or sound files, and makes samples of them with the model's own processor."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from trtquant.accuracy.sample_files import SIZE_LIMIT
from trtquant.core.errors import InputError, about, blaming_input, require
from trtquant.core.logs import progress
from trtquant.core.wording import some
from trtquant.families import media_inputs, processors
from trtquant.families.encoder import MODALITIES, data_inputs
from trtquant.families.family import is_transformers_model
from trtquant.families.processors import Medium
from trtquant.recipes.calibration_folder import FILE_LIMIT, NOUNS, Folder, spread

PIXEL_LIMIT, ASPECT_LIMIT = 128_000_000, 50
"""A processor that scales the short side up would make a huge tensor of a thin strip."""
SECONDS, LEAST_SECONDS = 30, 0.1
"""How much of a sound file is read, and how short it may be."""
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF")
"""Pillow goes by a file's contents, and would hand some other formats to an outside program."""
_GIVE_TENSORS = "Give a safetensors or npz file of the model's inputs."
_REMOVE = "Replace or remove that file."


def read(path: Path, model: Any, *, trust: bool) -> list[dict[str, Tensor]]:
    """One sample for each file, with those of the processor's results that the model takes."""
    media, folder = _media_of(model, path), Folder.of(path)
    medium: Any = folder.require(*media)
    files = folder.holding(medium)
    if others := sorted(set(folder.files) - set(files)):
        names = some([str(file.relative_to(path)) for file in others])
        progress.warning(f"{path}: left out {names}, since only {NOUNS[medium]} of known types are read.")
    if len(files) > FILE_LIMIT:
        progress.warning(f"{path}: using {FILE_LIMIT} of its {len(files)} {NOUNS[medium]}, evenly spaced.")
    try:
        processor = processors.load(model, medium, trust=trust)
    except InputError as error:
        raise InputError(f"{path} cannot be used, since {error} {_GIVE_TENSORS}") from error
    progress.info("Reading the %s", NOUNS[medium])
    samples, size, taken = [], 0, media_inputs.parameters(model)
    for file in spread(files):
        with about(file):
            if not file.is_file():  # A broken link, or a pipe that would never answer.
                raise InputError(f"it is not a file that can be read. {_REMOVE}")
            item = _picture(file, model) if medium == "image" else _sound(file, processor.sampling_rate)
            sample = processors.applied(processor, medium, item)
        samples.append({name: x for name, x in sample.items() if name in taken})
        if (size := size + sum(x.nbytes for x in samples[-1].values())) > SIZE_LIMIT:
            raise InputError(
                f"{path} gives over {SIZE_LIMIT >> 30} GiB of inputs. Use fewer or smaller files."
            )
    return samples


def _media_of(model: Any, path: Path) -> list[Medium]:
    name = type(model).__name__
    if not is_transformers_model(model):
        raise InputError(f"{path} is a folder, but {name} has no processor for its files. {_GIVE_TENSORS}")
    kinds = {MODALITIES[key] for key in data_inputs(model)}
    kinds -= {"image"} if media_inputs.frame_count(model) else set()
    media: tuple[Medium, ...] = ("image", "audio")
    if not kinds.intersection(media):
        advice = "Give a text file, or a safetensors or npz file." if "text" in kinds else _GIVE_TENSORS
        raise InputError(f"{path} is a folder, but {name} takes no picture or sound by itself. {advice}")
    return [medium for medium in media if medium in kinds]


def _picture(file: Path, model: Any) -> Any:
    """The first frame, turned upright, in the model's colours."""
    pillow, operations = (
        require(f"PIL.{name}", "A picture", "huggingface") for name in ("Image", "ImageOps")
    )
    with (
        blaming_input("Pillow cannot decode it", _REMOVE),
        warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning),
        pillow.open(file, formats=_FORMATS) as opened,
    ):
        short, long = sorted(opened.size)
        if short * long > PIXEL_LIMIT or long > ASPECT_LIMIT * short:
            raise InputError(
                f"it is {opened.width}x{opened.height}, and the limits are {PIXEL_LIMIT // 10**6} megapixels "
                f"and sides of {ASPECT_LIMIT} to 1. {_REMOVE}"
            )
        picture = operations.exif_transpose(opened)
        if picture.mode in ("I", "F"):
            raise InputError("its pixels have 32 bits, whose range is unknown. Save it with 8 or 16 bits.")
        if picture.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
            picture = pillow.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        is_grey = getattr(media_inputs.vision_config(model), "num_channels", 3) == 1
        return picture.convert("L" if is_grey else "RGB")


def _sound(file: Path, rate: int) -> Any:
    """The start of the file, mixed down to one channel at this sample rate."""
    soundfile, soxr = (require(name, "A sound file", "huggingface") for name in ("soundfile", "soxr"))
    with blaming_input("libsndfile cannot decode it", _REMOVE), file.open("rb") as data:
        with soundfile.SoundFile(data) as sound:
            own_rate, channels = sound.samplerate, sound.read(SECONDS * sound.samplerate, "float32", True)
        if len(channels) < LEAST_SECONDS * own_rate:
            raise InputError(f"it is shorter than {LEAST_SECONDS} seconds. {_REMOVE}")
        if not np.isfinite(channels).all():
            raise InputError(f"it holds NaN or infinity. {_REMOVE}")
        return soxr.resample(channels.mean(axis=1), own_rate, rate)
