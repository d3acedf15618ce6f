"""``trtquant cache``, which lists or empties the cache of block plans."""

import argparse
import dataclasses
from datetime import datetime

from trtquant.blocks.cache import LIMIT_VARIABLE, Listed, PlanCache
from trtquant.cli import output
from trtquant.cli.source_kind import is_model_directory
from trtquant.core.errors import BuildError, InputError
from trtquant.core.paths import expanded
from trtquant.core.wording import aligned, size, some
from trtquant.manifest.ownership import MANIFEST
from trtquant.runtime import kernel_cache


def run(args: argparse.Namespace) -> int:
    cache = PlanCache(args.directory)
    if args.directory is not None and not cache.directory.exists():
        raise InputError(f"{cache.directory} does not exist. Give a cache's directory, or none for your own.")
    if args.clear:
        _clear(cache, kernels=args.directory is None, as_json=args.json)
    else:
        _list(cache, as_json=args.json)
    return 0


def inspect(args: argparse.Namespace) -> bool:
    """For ``trtquant inspect``: lists SOURCE if it is only a cache of plans, and returns whether it is."""
    path = expanded(args.source)
    if not (args.source and path.is_dir()) or is_model_directory(path) or (path / MANIFEST).exists():
        return False
    if has_plans := bool((cache := PlanCache(path)).listing()):
        _list(cache, as_json=args.json)
    return has_plans


def _list(cache: PlanCache, *, as_json: bool) -> None:
    rows = cache.listing()
    total = sum(row.bytes for row in rows)
    plans = [dataclasses.asdict(row) | {"last_used": _last_used(row).isoformat()} for row in rows]
    data = {"directory": str(cache.directory), "plans": plans, "bytes": total, "limit_bytes": cache.limit}
    table = [*aligned([["block", "target", "TensorRT", "size", "last used"], *map(_cells, rows)]), ""]
    summary = (
        f"{cache.directory} holds {_plans(len(rows))}, {size(total)} in all. The limit is "
        f"{size(cache.limit)}, and {LIMIT_VARIABLE} changes it."
    )
    output.show(data, [*table, summary] if rows else [summary], as_json=as_json)


def _cells(row: Listed) -> list[str]:
    built = f"{row.tensorrt.version} ({row.tensorrt.flavour})" if row.tensorrt else "-"
    label = f"{row.name} (damaged)" if row.label is None else row.label
    return [label, row.target or "-", built, size(row.bytes), f"{_last_used(row):%Y-%m-%d %H:%M}"]


def _clear(cache: PlanCache, *, kernels: bool, as_json: bool) -> None:
    rows = cache.listing()
    failures, nbytes = cache.clear(), sum(row.bytes for row in rows)
    kernel_bytes = kernel_cache.clear() if kernels else 0
    if failures:
        raise BuildError(
            f"could not remove {some(failures)}. Close any program that uses the cache, check that you may "
            "write there, and try again."
        )
    data = {"removed_plans": len(rows), "removed_bytes": nbytes, "removed_kernel_bytes": kernel_bytes}
    also = f" and {size(kernel_bytes)} of compiled kernels" if kernels else ""
    line = f"Removed {_plans(len(rows))} ({size(nbytes)}){also} from {cache.directory}."
    output.show({"directory": str(cache.directory), **data}, [line], as_json=as_json)


def _last_used(row: Listed) -> datetime:
    return datetime.fromtimestamp(int(row.last_used)).astimezone()


def _plans(count: int) -> str:
    return f"{count} plan{'' if count == 1 else 's'}"
