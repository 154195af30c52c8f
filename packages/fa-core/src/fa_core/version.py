"""The release of fa-core."""

__version__ = "0.6.0"
