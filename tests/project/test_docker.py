"""What hadolint and Compose cannot know: that docker/ agrees with the rest of the project."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest
import yaml

from trtquant.cli import arguments

CHECKOUT = Path(__file__).parents[2]
DOCKER = CHECKOUT / "docker"
EXTRAS = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
replay = runpy.run_path(str(DOCKER / "replay.py"))


@pytest.mark.parametrize(("file", "target"), [("rtx", "run"), ("rtx", "build"), ("datacenter", "datacenter")])
def test_an_image_is_not_run_as_root(file, target):
    (stage,) = (s for s in replay["read_stages"](DOCKER / f"{file}.Dockerfile") if s.name == target)
    assert int([text for instruction, text in stage.steps if instruction == "USER"][-1]) > 0


@pytest.mark.parametrize("flavour", ["rtx", "datacenter"])
def test_a_building_image_has_each_source_library_and_one_tensorrt(flavour):
    """pip only warns of an extra that does not exist."""
    lists = re.findall(r"(?:whl\)\[|ARG EXTRAS=)([a-z,]+)", (DOCKER / f"{flavour}.Dockerfile").read_text())
    assert set(",".join(lists).split(",")) - {""} == EXTRAS.keys() - {"dev", "rtx", "datacenter"} | {flavour}


def test_both_flavours_pin_one_release_of_torch_tensorrt():
    (version,) = re.findall(r"torch-tensorrt-rtx==(\S+)", (CHECKOUT / "constraints.txt").read_text())
    assert f"torch-tensorrt=={version} " in (DOCKER / "datacenter.Dockerfile").read_text()


@pytest.mark.parametrize("service", ["engine", "repository"])
def test_compose_gives_commands_that_the_command_line_takes(service):
    words = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"][service]["command"]
    program, *rest = (re.sub(r"\$\{\w+:-(.*)\}", r"\1", word) for word in words)
    assert program == "trtquant"
    assert arguments.parser().parse_args(rest).command == rest[0]


def test_the_context_keeps_the_link_and_leaves_out_the_rest_of_the_checkout(tmp_path):
    replay["copy_context"](context := tmp_path / "context")
    assert (context / "trtquant/converters").resolve() == context.resolve() / "converters"
    assert {path.name for path in context.iterdir() if path.is_dir()} == {"converters", "trtquant"}


@pytest.mark.parametrize(
    "step", ["ADD a /a", "COPY --chown=1 a /a", "COPY a b /c/", "RUN --mount=type=cache true", "USER name"]
)
def test_the_replay_refuses_a_step_that_it_cannot_do_as_docker_does(step, tmp_path):
    with pytest.raises(replay["ReplayError"], match="cannot replay"):
        replay["Image"](tmp_path).apply(*step.split(maxsplit=1), tmp_path, {})
