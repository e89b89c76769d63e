"""The wheel, in a new environment outside the checkout.

That environment borrows the dependencies of this one, so that torch is not downloaded again. It sees only
those that the wheel asks for, and so none of the extras.
"""

import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import REPOSITORY


@dataclass
class Installation:
    wheel: Path
    folder: Path

    @property
    def site_packages(self):
        return Path(sysconfig.get_path("purelib", "venv", {"base": self.folder}))

    def run(self, program, *arguments, cwd=None, status=0):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.folder / "bin" / program, *arguments]
        done = subprocess.run(
            command, cwd=cwd or self.folder, env=env, capture_output=True, text=True, timeout=200
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def python(self, code, **options):
        return self.run("python", "-c", code, **options)


def needed_by(requirements, extras=(), found=None):
    """The installed distributions that these requirements bring with them."""
    found = {} if found is None else found
    for wanted in map(Requirement, requirements or ()):
        applies = not wanted.marker or any(wanted.marker.evaluate({"extra": each}) for each in ("", *extras))
        if applies and (key := (wanted.name, frozenset(wanted.extras))) not in found:
            found[key] = distribution = importlib.metadata.distribution(wanted.name)
            assert wanted.specifier.contains(distribution.version, prereleases=True), wanted
            needed_by(distribution.requires, wanted.extras, found)
    return found.values()


def borrow_dependencies(site_packages):
    (ours,) = importlib.metadata.distributions(name="shardscope", path=[str(site_packages)])
    for distribution in needed_by(ours.requires):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(distribution.locate_file(name))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    # By way of the source archive, as a release is built.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", folder, REPOSITORY], check=True)
    fresh = Installation(next(folder.glob("*.whl")), folder / "environment")
    venv.create(fresh.folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", fresh.folder / "bin/python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", fresh.wheel], check=True)
    borrow_dependencies(fresh.site_packages)
    return fresh


def test_the_wheel_holds_the_three_typed_packages_and_they_are_what_gets_imported(installed):
    packages = ["shardscope", "shardscope_dashboards", "shardscope_telemetry"]
    with zipfile.ZipFile(installed.wheel) as wheel:
        names = wheel.namelist()
    assert sorted({name.split("/")[0] for name in names if ".dist-info/" not in name}) == packages
    assert {f"{package}/py.typed" for package in packages} <= set(names)
    found = installed.python(f"for name in {packages}: print(__import__(name).__path__[0])").stdout
    assert [Path(line).resolve() for line in found.splitlines()] == [
        installed.site_packages.resolve() / package for package in packages
    ]


def test_the_demo_and_its_report_work(installed, tmp_path):
    installed.run("shardscope", "demo", "--epochs=1", cwd=tmp_path)  # exits with 1 if a sample is lost
    made_by_demo = (tmp_path / "shardscope-demo/report.html").read_text()
    arguments = "report", "shardscope-demo", "--output=again.html", "--trace=trace.json", "--json"
    result = json.loads(installed.run("shardscope", *arguments, cwd=tmp_path).stdout)
    assert result["ranks"] == [0]
    for page in (made_by_demo, (tmp_path / "again.html").read_text()):
        assert result["run"] in page and "polygon(" in page
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_the_dashboards_and_rules_are_those_of_the_repository(installed, tmp_path):
    installed.run("shardscope", "dashboards", tmp_path)

    def contents(folder):
        return {
            path.name: path.read_bytes() for path in [*folder.glob("grafana/*.json"), folder / "alerts.yml"]
        }

    assert len(contents(tmp_path)) > 1
    assert contents(tmp_path) == contents(REPOSITORY / "dashboards/shardscope_dashboards")


def test_importing_starts_no_thread_opens_no_socket_and_needs_no_torch(installed):
    code = """
import sys, threading
sockets = []
sys.addaudithook(lambda event, _: event == "socket.__new__" and sockets.append(event))
import shardscope
print(threading.active_count(), sockets, {"torch", "boto3"} & set(sys.modules))
"""
    assert installed.python(code).stdout == "1 [] set()\n"


def test_help_imports_nothing_heavy(installed):
    done = installed.run("python", "-X", "importtime", "-m", "shardscope", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "demo" in done.stdout
    assert not imported & {"torch", "boto3", "botocore", "numpy", "opentelemetry.sdk"}


def test_every_public_name_works_without_the_extras(installed):
    installed.python("from shardscope import *; import shardscope.testing")


def test_a_missing_extra_names_its_install_command(installed, tmp_path):
    code = """
import pathlib, shardscope, shardscope.testing

def read(name, data, **options):
    pathlib.Path(name).write_bytes(data)
    next(iter(shardscope.StreamingDataset(name, **options)))

def tar(field):
    return shardscope.testing.tar_bytes([{"__key__": "0", field: bytes(100)}])

for attempt in (
    lambda: read("images.tar", tar("png"), decode=True),
    lambda: read("rows.parquet", b"PAR1" + bytes(100) + b"PAR1"),
    lambda: __import__("shardscope.pytorch.lightning"),
):
    try:
        attempt()
    except shardscope.ConfigurationError as error:
        print(error)
"""
    extras = ["images", "parquet", "lightning"]
    messages = installed.python(code, cwd=tmp_path).stdout.splitlines()
    assert [each[each.index("pip install") :] for each in messages] == [
        f"pip install 'shardscope[{e}]'" for e in extras
    ]
    (metadata,) = importlib.metadata.distributions(name="shardscope", path=[str(installed.site_packages)])
    assert set(extras) <= set(metadata.metadata.get_all("Provides-Extra"))


def test_a_mistake_gives_a_plain_error_and_an_exit_code_of_its_kind(installed, tmp_path):
    for arguments, status in (
        (["report", tmp_path], 3),
        (["index", tmp_path / "absent"], 3),
        (["nothing"], 2),
    ):
        done = installed.run("shardscope", *arguments, status=status)
        assert "Error" in done.stderr and "Traceback" not in done.stderr
