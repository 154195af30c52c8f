"""The release of fa-core."""

__version__ = "0.7.0"
