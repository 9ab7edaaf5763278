"""The files of deploy/ that cannot be run here, checked against their tools' schemas."""

import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
import yaml

from camels_lake.cli import main
from tests.deploy.hosts import DEPLOY, need
from tests.deploy.isolated import ROOT, SITE


def misspelt(text, key):
    assert key in text
    return text.replace(key, key[:-1], 1)


def systemd_verify(folder, change=lambda text: text):
    need("systemd-analyze", host=False)
    for unit in DEPLOY.glob("systemd/*"):  # the program of `ExecStart` must exist
        text = unit.read_text().replace(f"{SITE}/venv", sys.prefix)
        (folder / unit.name).write_text(change(text))
    command = ["systemd-analyze", "verify", "--recursive-errors=no", *folder.iterdir()]
    return subprocess.run(command, capture_output=True, text=True)


def test_systemd_accepts_the_units(tmp_path):
    done = systemd_verify(tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("key", ["ReadWritePaths", "Persistent"])
def test_systemd_refuses_a_misspelt_key(tmp_path, key):
    done = systemd_verify(tmp_path, lambda text: text.replace(key, key[:-1]))
    assert done.returncode != 0
    assert key[:-1] in done.stderr


def closed(schema):
    """The same, refusing unknown keys as `kubectl --validate=strict` does."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    return schema | ({"additionalProperties": False} if "properties" in schema else {})


def validate_manifests(text):
    kubernetes = pytest.importorskip("kubernetes_validate.utils")
    import jsonschema

    for manifest in yaml.safe_load_all(text):
        if manifest["kind"] != "DaskCluster":
            kubernetes.validate(manifest, "1.33", strict=True)
            continue
        operator = Path(importlib.util.find_spec("dask_kubernetes").origin).parent
        [path] = operator.rglob("crds/daskcluster.yaml")
        definition = yaml.load(path.read_text(), yaml.CSafeLoader)["spec"]
        [version] = definition["versions"]
        assert manifest["apiVersion"] == f"{definition['group']}/{version['name']}"
        schema = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
        jsonschema.Draft4Validator(closed(schema)).validate(manifest["spec"])


@pytest.mark.parametrize("path", sorted(DEPLOY.glob("kubernetes/*")), ids=lambda path: path.name)
def test_kubernetes_manifests_are_strictly_valid(path):
    validate_manifests(path.read_text())


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("ingest.yaml", "concurrencyPolicy"),
        ("ingest.yaml", "readOnly"),
        ("dask-cluster.yaml", "replicas"),
        ("dask-cluster.yaml", "limits"),
        ("dask-cluster.yaml", "policyTypes"),
    ],
)
def test_kubernetes_refuses_a_misspelt_key(name, key):
    jsonschema = pytest.importorskip("jsonschema")
    with pytest.raises(jsonschema.ValidationError, match=f"'{key[:-1]}' was unexpected"):
        validate_manifests(misspelt((DEPLOY / "kubernetes" / name).read_text(), key))


def test_scheduled_commands_use_options_that_exist():
    text = (DEPLOY / "systemd/camels-ingest.service").read_text()
    commands = [shlex.split(line) for line in re.findall(r"bin/camels-lake (.*)", text)]
    job = yaml.safe_load((DEPLOY / "kubernetes/ingest.yaml").read_text())["spec"]["jobTemplate"]
    [container] = job["spec"]["template"]["spec"]["containers"]
    commands.append([word.replace("$(PART)", "0") for word in container["args"][1:]])
    assert commands[-1][-1] == f"0/{job['spec']['completions']}"
    assert len(commands) == 3
    for name, *words in commands:
        command = main.commands[name]  # only parsed, since the files that it names are not here
        _, left_over, _ = command.make_parser(click.Context(command)).parse_args(words)
        assert left_over == []


def test_the_image_copies_what_the_package_is_built_from():
    lines = re.findall(r"^COPY (?!--)(.*) \S+$", (DEPLOY / "Dockerfile").read_text(), re.M)
    copied = " ".join(lines).split()
    assert {"camels_lake", "catalogs", "pyproject.toml", "uv.lock"} <= set(copied)
    assert [name for name in copied if not (ROOT / name).exists()] == []
