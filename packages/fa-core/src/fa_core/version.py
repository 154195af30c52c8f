"""The release of fa-core."""

__version__ = "0.9.0"
