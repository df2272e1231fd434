"""Small FiBiNETs, requests for them, and the check that a ranker gives its model's logits."""

from model_cases import RICH, rich_columns, scrambled
from torch.testing import assert_close

from gatekern.models import FiBiNET

REQUEST = ["user", "title", "tags"]


def build(fields=RICH, hidden=(7, 8), width=4, **options):
    options = {"senet_activation": "sigmoid"} | options
    return scrambled(FiBiNET(fields, width, hidden, **options))


def draw(count, request=REQUEST):
    """The ranker's inputs, and the same with the request's row repeated."""
    batch = rich_columns(count) | {name: rich_columns(1)[name] for name in request}
    return batch, {name: t.expand(count, *t.shape[1:]) for name, t in batch.items()}


def assert_ranks(ranker, model, count=9, request=REQUEST):
    batch, repeated = draw(count, request)
    assert_close(ranker(batch), model.eval()(repeated), rtol=1e-4, atol=1e-4)
