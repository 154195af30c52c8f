"""A directory of installed packages, and processes that see it before any other."""

import os
import subprocess
import sys

import pytest


class Site:
    def __init__(self, directory):
        self.directory = directory
        self.path = directory / "site"

    def project(self, name, version, source, backend=None):
        """Write a package of one module. `backend` names its entry point."""
        module = name.replace("-", "_")
        root = self.directory / name
        (root / module).mkdir(parents=True)
        (root / module / "__init__.py").write_text(source)
        lines = ["[build-system]", 'requires = ["hatchling"]', 'build-backend = "hatchling.build"']
        lines += ["[project]", f'name = "{name}"', f'version = "{version}"']
        if backend:
            lines += [
                '[project.entry-points."fa_core.backends"]',
                f'{backend} = "{module}:backend"',
            ]
        (root / "pyproject.toml").write_text("\n".join(lines))
        return root

    def install(self, *projects):
        """pip builds a wheel of each and installs it."""
        offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-compile")
        self.python("-m", "pip", "install", *offline, f"--target={self.path}", *projects)

    def python(self, *arguments):
        """Return what the process printed."""
        paths = filter(None, (str(self.path), os.environ.get("PYTHONPATH")))
        variables = {"PYTHONPATH": os.pathsep.join(paths), "FA_CACHE_DIR": str(self.directory)}
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.directory,
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
