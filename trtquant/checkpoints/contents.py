"""A checkpoint as layers: which are quantized, and how each is read."""

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from trtquant.checkpoints import methods
from trtquant.checkpoints.description import Description, Given, describe
from trtquant.checkpoints.entry import Entry, Reader, Stored, entries_of
from trtquant.checkpoints.naming import is_other_model
from trtquant.errors import InputError, about
from trtquant.formats.assembly import dims
from trtquant.mapping import release
from trtquant.tensor_files import Checkpoint

FOR_THIS_MODEL = "Check that the checkpoint is for this model."


@dataclass(frozen=True)
class Contents:
    checkpoint: Checkpoint
    description: Description
    entries: dict[str, Entry]
    readers: dict[str, Reader]
    prefix: str
    outside: list[str]
    """The keys that are not under the prefix, or are another model's."""

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, config: Given, prefix: str = "", layers: Collection[str] | None = None
    ) -> "Contents":
        """What lies under the prefix. Given a module's layers, another model beside them is left out too."""

        def belongs(name: str) -> bool:
            is_other = (
                layers is not None and is_other_model(f"{name}.") and name.partition(".")[0] not in layers
            )
            return f"{name}.".startswith(prefix) if prefix else not is_other

        everything = entries_of(checkpoint)
        entries = {name: entry for name, entry in everything.items() if belongs(name)}
        others = (entry for name, entry in everything.items() if name not in entries)
        outside = [entry.key(suffix) for entry in others for suffix in entry.tensors]
        description = describe(checkpoint, entries, config)
        readers = methods.readers_for(entries, description)
        return cls(checkpoint, description, entries, readers, prefix, outside)

    def read(self, entry: Entry) -> Stored:
        """Checks every scale, and takes from the entry what it has used."""
        sources = list(entry.tensors.values())
        with torch.no_grad():
            stored = self.readers[entry.name](entry)
            if stored.layer is None:
                return stored
            weight = stored.layer.weight
            if entry.shape not in (None, weight.shape):
                raise InputError(
                    f"its weight has the shape {dims(weight.shape)} in the file, and {dims(entry.shape)} in "
                    f"the module. {FOR_THIS_MODEL}"
                )
            layer = dataclasses.replace(stored.layer, weight=weight.checked())
        kept = {tensor.data_ptr() for tensor in layer.tensors()}
        for tensor in sources:
            if tensor.data_ptr() not in kept:
                release(tensor)
        return dataclasses.replace(stored, layer=layer)


@contextmanager
def naming_file_and_layer(entry: Entry) -> Iterator[None]:
    with about(entry.file), about(entry.name or "the top level"):
        yield
