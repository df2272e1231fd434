"""What the tests that need a GPU share. `./run-gpu --rehearse` runs most of them without one."""

import warnings

import pytest
from support import GPU

import gatekern

DEVICE = "cuda" if GPU else "cpu"
or_rehearsed = pytest.mark.needs("GPU or rehearsal")
never_rehearsed = pytest.mark.needs("GPU")


@pytest.fixture(
    params=["default", pytest.param("cuda", marks=[never_rehearsed, pytest.mark.needs("cuda")])],
    autouse=True,
)
def backend(request):
    """The default is what users run: Triton, with nothing forced and autograd's own threads."""
    if request.param == "cuda":
        with gatekern.use_backend("cuda"):
            yield "cuda"
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "gatekern: ")  # as a fall to another backend would
            yield None
