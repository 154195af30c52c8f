"""The release of fa-core."""

__version__ = "0.5.0"
