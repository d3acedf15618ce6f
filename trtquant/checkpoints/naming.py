"""Finds the module's names in a checkpoint: under a prefix, or as the parts of a fused layer."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from trtquant.errors import InputError
from trtquant.report import some

Split = Mapping[str, Sequence[str]]

_OTHER_MODELS = (
    *(f"text_encoder{end}." for end in ("", "s", "_2", "_3", "_4")),
    "vae.",
    "conditioner.",
    "cond_stage_model.",
    "first_stage_model.",
    "model_ema.",
)
_SPELLINGS = ("{}", "{}_proj", "to_{}", "w{}")
# Not query_key_value, whose rows alternate head by head in some models.
_PARTS = {
    "qkv": (["q", "k", "v"], ["query", "key", "value"]),
    "kv": (["k", "v"], ["key", "value"]),
    "gate_up": (["gate", "up"],),
}
_FUSED = {
    spelling.format(fused): [
        [other.format(part) for part in parts] for parts in choices for other in _SPELLINGS
    ]
    for fused, choices in _PARTS.items()
    for spelling in _SPELLINGS
}


@dataclass(frozen=True)
class Names:
    """How a file's keys, less their prefix, differ from the module's."""

    rename: Callable[[str], str]
    split: Split
    orders: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By the module's key: which of so many equal runs of the file's rows comes at each place."""


def is_other_model(key: str) -> bool:
    return key.startswith(_OTHER_MODELS)


def dotted(prefix: str) -> str:
    return prefix and f"{prefix.rstrip('.')}."


def votes_for_prefixes(names: Collection[str], keys: Iterable[str]) -> list[tuple[str, int]]:
    """How many of the names are among the keys under each prefix. The most come first, then the shortest."""
    votes: Counter[str] = Counter()
    for key in keys:
        starts = [0, *(i + 1 for i, letter in enumerate(key) if letter == ".")]
        votes.update(key[:start] for start in starts if key[start:] in names)
    return sorted(votes.items(), key=lambda vote: (-vote[1], len(vote[0]), vote[0]))


def prefix_of(slots: Collection[str], keys: Collection[str], given: str | None, split: Split) -> str:
    """A model that lacks a few keys must not lose to another that has the same names."""
    if given is not None:
        if not any(key.startswith(dotted(given)) for key in keys):
            raise InputError(
                f"no key starts with {dotted(given)} It has {some(sorted(keys))}. Correct the prefix."
            )
        return dotted(given)
    votes = votes_for_prefixes({*slots, *fused_keys(slots, split)}, keys)
    close = [prefix for prefix, count in votes if 2 * count >= votes[0][1]]
    best, *rest = [prefix for prefix in close if not is_other_model(prefix)] or close or [""]
    if rivals := [prefix for prefix in rest if not (prefix.startswith(best) or best.startswith(prefix))]:
        raise InputError(
            f"the module fits under {some(sorted([best, *rivals]), 3)} Say which with prefix= or --prefix."
        )
    return best


def fused_keys(keys: Iterable[str], split: Split) -> set[str]:
    """What a file would call these weights, had it fused them."""
    by_first: dict[str, list[str]] = {}
    known: dict[str, Sequence[Sequence[str]]] = {**_FUSED, **{name: [parts] for name, parts in split.items()}}
    for fused, choices in known.items():
        for parts in choices:
            by_first.setdefault(parts[0].rpartition(".")[2], []).append(fused.rpartition(".")[2])
    layers = [key.removesuffix(".weight").rpartition(".") for key in keys if key.endswith(".weight")]
    return {
        f"{parent}{dot}{fused}.weight" for parent, dot, last in layers for fused in by_first.get(last, ())
    }


def parts_of(name: str, layers: Collection[str], split: Split) -> list[str]:
    """The module's layers that make up this one, in the order of its rows. Empty if there are none."""
    for fused, parts in split.items():
        if name == fused or name.endswith(f".{fused}"):
            found = [name.removesuffix(fused) + part for part in parts]
            if missing := [part for part in found if part not in layers]:
                raise InputError(f"split= names {some(missing)}, which the module lacks. Correct it.")
            return found
    if name in layers:
        return [name]
    last = name.rpartition(".")[2]
    choices = ([name.removesuffix(last) + part for part in parts] for parts in _FUSED.get(last, ()))
    return next((parts for parts in choices if all(part in layers for part in parts)), [])
