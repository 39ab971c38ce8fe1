"""Frame readers for videos, multi-page images and image directories."""

from runtime.io.frames.reader import Frames

__all__ = ["Frames"]
