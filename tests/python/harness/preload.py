"""What the fork server imports, once for all of its workers. None of it starts CUDA."""

import gc
import importlib

from tests.python.harness.worker import die_with_parent

die_with_parent()  # Or else a stopped worker would keep the server, and both would stay for ever.
for name in ("torch", "pytest", "unittest.mock"):
    importlib.import_module(name)
gc.freeze()
