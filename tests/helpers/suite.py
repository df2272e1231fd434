"""Where the suite's files are, for whatever starts another Python. It imports no PyTorch."""

import os
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]


def file_of(name):
    """The path from the root to test_<name>.py, whichever folder holds it."""
    (path,) = _ROOT.glob(f"tests/*/test_{name}.py")
    return str(path.relative_to(_ROOT))


def python_path(*first):
    """A PYTHONPATH of these folders, then the helpers' and the simulators', then this process's."""
    folders = *first, _ROOT / "tests/helpers", _ROOT / "tests", os.environ.get("PYTHONPATH")
    return os.pathsep.join(str(folder) for folder in folders if folder)
