import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's caches of plans and kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRTQUANT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TRTQUANT_CACHE_LIMIT", raising=False)
        yield


def pytest_collection(session):
    """Loads the fixtures only in a process that runs tests, because they import whole libraries."""
    for name in ("comfyui_node", "commands", "fast_matmul", "kernel_log", "simulated_gpu", "stock_compile"):
        session.config.pluginmanager.import_plugin(name)


def pytest_collection_finish():
    """Keeps the garbage collector from scanning every imported library again, for seconds each time."""
    gc.collect()
    gc.freeze()
    frozen = gc.get_freeze_count()
    gc.get_freeze_count = lambda: frozen  # Counting walks them all, and each lowering asks twice.


def pytest_terminal_summary(terminalreporter):
    """The table of ``make test-gpu``."""
    reports = [
        report
        for outcome in ("passed", "failed")
        for report in terminalreporter.getreports(outcome)
        if "gpu" in report.keywords and dict(report.user_properties).get("machine")
    ]
    if reports:
        rows = [
            f"| {r.head_line} | {r.outcome} | {dict(r.user_properties).get('figure', '')} |" for r in reports
        ]
        header = [
            dict(reports[0].user_properties)["machine"],
            "",
            "| Case | Result | Error |",
            "| --- | --- | --- |",
        ]
        terminalreporter.write_sep("=", "please send this table")
        terminalreporter.write_line("\n".join([*header, *sorted(rows)]))
