"""Tests rtx.Dockerfile without Docker: replays its steps in a clean Debian root, and builds engines there.

It needs root, debootstrap and bubblewrap. The roots are made under TMPDIR and deleted afterwards. It reads
DEBIAN_MIRROR, and passes the environment variables that match PASSED_ON to each step.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from string import Template

CHECKOUT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_UID = "4321"
"""A uid with no entry in /etc/passwd, as ``docker run --user`` may give."""
PASSED_ON = (
    r"PIP_.*|HF_HUB_.*|HF_ENDPOINT|(?i:(https?|no)_proxy)|SSL_CERT_FILE|REQUESTS_CA_BUNDLE|OMP_NUM_THREADS"
)
DOCKER_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class ReplayError(Exception):
    pass


@dataclass
class Stage:
    name: str
    base: str
    steps: list[tuple[str, str]] = field(default_factory=list)


def read_stages(dockerfile: Path) -> list[Stage]:
    lines = [line for line in dockerfile.read_text().splitlines() if not line.lstrip().startswith("#")]
    stages: list[Stage] = []
    for line in filter(str.strip, "\n".join(lines).replace("\\\n", "").splitlines()):
        instruction, text = line.split(maxsplit=1)
        if instruction == "FROM":
            base, _, name = text.split()
            stages.append(Stage(name, base))
        else:
            stages[-1].steps.append((instruction, text))
    return stages


def copy_context(destination: Path) -> None:
    """Copies the build context as Docker does: the last matching .dockerignore rule wins, and links stay."""
    rules = [line for line in (CHECKOUT / ".dockerignore").read_text().splitlines() if line[:1] not in "#"]

    def is_ignored(path: Path) -> bool:
        parts = path.relative_to(CHECKOUT).parts
        for rule in reversed(rules):
            pattern = rule.removeprefix("!")
            name = pattern.removeprefix("**/")
            if "/" in name:
                raise ReplayError(f".dockerignore: only NAME and **/NAME are replayed, not {rule}")
            if any(fnmatchcase(part, name) for part in (parts[:1] if name == pattern else parts)):
                return rule == pattern
        return False

    def ignored(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if is_ignored(Path(folder, name))]

    shutil.copytree(CHECKOUT, destination, symlinks=True, ignore=ignored)


def host_settings() -> tuple[dict[str, str], list[str]]:
    """The environment variables to pass on, and mounts for the files that they name.

    The files are mounted under /run/host, so that they hide nothing in the image.
    """
    variables = {name: value for name, value in os.environ.items() if re.fullmatch(PASSED_ON, name)}
    variables.pop("HF_HUB_CACHE", None)  # The image's own cache is under test.
    mounts = []
    for name, value in variables.items():
        if value.startswith("/") and Path(value).exists():
            variables[name] = f"/run/host/{name}"
            mounts += ["--ro-bind", value, variables[name]]
    return variables, mounts


@dataclass
class Image:
    root: Path
    env: dict[str, str] = field(default_factory=lambda: {"PATH": DOCKER_PATH})
    args: dict[str, str] = field(default_factory=dict)
    user: str = "0"
    workdir: str = "/"
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)

    @classmethod
    def bootstrap(cls, base: str, root: Path) -> "Image":
        """Recreates a Debian base image: debootstrap's minbase, with the updates and security suites."""
        if not (match := re.fullmatch(r"debian:([a-z]+)-\d{8}(-slim)?", base)):
            raise ReplayError(f"only a dated Debian image can be replayed, not {base}")
        suite, mirror = match[1], os.environ.get("DEBIAN_MIRROR", "http://deb.debian.org/debian")
        subprocess.run(["debootstrap", "--variant=minbase", suite, root, mirror], check=True)
        (root / "etc/apt/sources.list").write_text(
            f"deb {mirror} {suite} main\n"
            f"deb {mirror} {suite}-updates main\n"
            f"deb {mirror}-security {suite}-security main\n"
        )
        return cls(root)

    def fork(self, root: Path) -> "Image":
        subprocess.run(["cp", "--archive", "--reflink=auto", self.root, root], check=True)
        return replace(self, root=root, env=dict(self.env), args={})

    def inside(self, path: str) -> Path:
        return self.root / Path(self.workdir, path).relative_to("/")

    def execute(self, command: list[str], user: str, mounts: list[str]) -> None:
        settings, files = host_settings()
        sandbox = ["bwrap", "--bind", str(self.root), "/", "--dev", "/dev", "--proc", "/proc"]
        sandbox += ["--ro-bind", "/sys", "/sys", "--perms", "1777", "--tmpfs", "/dev/shm"]
        sandbox += ["--tmpfs", "/run", "--perms", "755", "--dir", "/run/host", *files, *mounts]
        sandbox += ["--ro-bind", "/etc/resolv.conf", "/etc/resolv.conf"]
        sandbox += ["--ro-bind", "/etc/hosts", "/etc/hosts"]
        sandbox += ["--unshare-pid", "--die-with-parent", "--chdir", self.workdir, "--clearenv"]
        home = {"HOME": "/root" if user == "0" else "/"}
        for name, value in (home | settings | self.args | self.env).items():
            sandbox += ["--setenv", name, value]
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        if status := subprocess.run([*sandbox, *become, *command], check=False).returncode:
            raise ReplayError(f"exit status {status} from {shlex.join(command)}")

    def run(self, line: str = "", user: str | None = None, volumes: dict[Path, str] | None = None) -> None:
        """The equivalent of ``docker run``."""
        command, user = self.entrypoint + (shlex.split(line) or self.cmd), user or self.user
        print(f"==> {self.root.name}, as uid {user}: {shlex.join(command)}", flush=True)
        mounts = [word for host, path in (volumes or {}).items() for word in ("--bind", str(host), path)]
        self.execute(command, user, mounts)

    def apply(self, instruction: str, text: str, context: Path, earlier: dict[str, "Image"]) -> None:
        """Applies one instruction. A form that cannot be replayed exactly is an error, and never skipped."""
        if instruction == "RUN" and not text.startswith(("--", "[")):
            self.execute(["/bin/sh", "-c", text], self.user, [])
        elif instruction == "COPY" and (match := re.fullmatch(r"(?:--from=(\S+) )?([^-]\S*) (\S+)", text)):
            source = (earlier[match[1]].root if match[1] else context) / match[2].lstrip("/")
            self._copy(source, match[3])
        elif instruction in ("ENV", "ARG"):
            words = shlex.split(Template(text).substitute(self.args | self.env))
            (self.env if instruction == "ENV" else self.args).update(word.split("=", 1) for word in words)
        elif instruction == "WORKDIR":
            self.workdir = str(Path(self.workdir, text))
            self.inside(".").mkdir(parents=True, exist_ok=True)
        elif instruction == "USER" and text.isdigit():
            self.user = text
        elif instruction == "ENTRYPOINT":
            self.entrypoint = json.loads(text)
        elif instruction == "CMD":
            self.cmd = json.loads(text)
        else:
            raise ReplayError(f"cannot replay {instruction} {text}")

    def _copy(self, source: Path, destination: str) -> None:
        target = self.inside(destination)
        if source.is_dir():
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        else:
            (target if destination.endswith("/") else target.parent).mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, target)


def replay(dockerfile: Path, scratch: Path) -> dict[str, Image]:
    copy_context(context := scratch / "context")
    images: dict[str, Image] = {}
    for stage in read_stages(dockerfile):
        print(f"==> FROM {stage.base} AS {stage.name}", flush=True)
        root = scratch / stage.name
        image = images[stage.base].fork(root) if stage.base in images else Image.bootstrap(stage.base, root)
        for instruction, text in stage.steps:
            print(f"==> {instruction} {text}", flush=True)
            image.apply(instruction, text, context, images)
        images[stage.name] = replace(image, args={})
    return images


def use(build: Image, run: Image, scratch: Path) -> None:
    """Builds engines as the image's own user and as another uid, and opens one in the ``run`` image."""
    build.run()
    build.run(f"build {MODEL} --quantize nvfp4 --target rtx5090 -o engine")
    build.run("inspect engine")
    for folder in (work := scratch / "work", cache := scratch / "cache"):
        folder.mkdir()
        os.chown(folder, int(OTHER_UID), int(OTHER_UID))
    volumes = {work: "/work", cache: "/cache"}
    options = "distilbert/distilgpt2 --quantize int8-weights --target rtx4090"
    build.run(f"build {options} --kv-cache -o engine", OTHER_UID, volumes)
    run.run("inspect engine", OTHER_UID, volumes)
    run.run(f"generate {options} --simulate --prompt Once --max-new-tokens 4", OTHER_UID, volumes)
    shutil.copy(CHECKOUT / "scripts/mlp.py", work)
    for recipe in ("nf4", "quanto-int4", "comfy-fp8", "torchao-int8"):
        build.run(f"check mlp.py:model --quantize {recipe} --target rtx5090", OTHER_UID, volumes)


def main() -> None:
    if os.geteuid() or not (shutil.which("debootstrap") and shutil.which("bwrap")):
        sys.exit("replay: run it as root, after `apt-get install debootstrap bubblewrap`.")
    os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory(prefix="trtquant-replay-") as scratch:
            images = replay(CHECKOUT / "docker/rtx.Dockerfile", Path(scratch))
            use(images["build"], images["run"], Path(scratch))
    except (ReplayError, subprocess.CalledProcessError) as error:
        sys.exit(f"replay: {error}")
    print("==> Every step ran, and both engines were built.")


if __name__ == "__main__":
    main()
