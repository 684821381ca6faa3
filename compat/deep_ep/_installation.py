"""Refuses a folder that holds both DeepEP and this package. pip lets one overwrite the other."""

from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

_folder = Path(__file__).parent
# Python would prefer DeepEP's native module to the `_C.py` beside it.
if any((_folder / f"_C{suffix}").exists() for suffix in EXTENSION_SUFFIXES):
    raise ImportError(
        f"shuttle: {_folder} holds files of both DeepEP and Shuttle; run"
        " `pip uninstall shuttle-deep-ep`, then `pip uninstall deep_ep`, and install one of them"
    )
