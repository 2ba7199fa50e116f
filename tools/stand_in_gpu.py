"""Lets one device play both parts, so that a machine with one GPU, or none, runs the two-GPU code."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def main_device_as_second() -> AbstractContextManager[Any]:
    """While it lasts, whatever `device` names is a second GPU that happens to be the main device."""
    return mock.patch("flux_steep.steep.offload.layout.named_device", lambda name, main, notify: main)
