"""The end of each of our `sitecustomize` files: leaves `sys.path`, and runs the real one."""

import os
import sys


def _make_way():  # type: () -> None
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = ours
        if "sitecustomize" not in str(error):
            raise


_make_way()
