"""The first module that fa-linear 0.2 imports. It is here to say that this is too old."""

from importlib import metadata

from fa_core.dispatch import versions

versions.refuse_before_import(metadata.distribution("fa-linear"))
