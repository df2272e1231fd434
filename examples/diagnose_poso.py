"""Plots POSO's diagnosis on KuaiRand-Pure: how far the last hidden layer moves when a rare feature
is masked, and when a balanced one is, with and without POSO."""

from dataclasses import replace
from pathlib import Path

import command_line
import kuairand
import torch
import training
from click_models import FLAT, HIDDEN, WIDTH, embedding
from kuairand import Data, Rows
from matplotlib.figure import Figure
from torch import Tensor, nn

import gatekern

FEATURES = "new user", "long video"  # a user's first impression; a duration above the median


class FlaggedMLP(nn.Module):
    """Both forms read both flags as inputs. POSO's gates read the rare one too."""

    def __init__(self, num_ids: int, poso: bool) -> None:
        super().__init__()
        self.table, self.flags = embedding(num_ids), embedding(2 * len(FEATURES))
        self.codes = nn.Parameter(torch.randn(2, 8))
        inputs, (first, second) = FLAT + len(FEATURES) * WIDTH, HIDDEN
        self.poso = poso
        self.hidden: nn.Module = (
            gatekern.nn.POSOMLP(inputs, HIDDEN, code_dim=8, gate_hidden_dim=32)
            if poso
            else nn.Sequential(
                nn.Linear(inputs, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU()
            )
        )
        self.head = nn.Linear(HIDDEN[-1], 1)

    def forward(self, rows: Rows) -> Tensor:
        ids, flags = rows.ids.split([len(kuairand.FIELDS), len(FEATURES)], 1)
        x = torch.cat(
            [self.table(ids), self.flags(flags + 2 * torch.arange(len(FEATURES)))], 1
        ).flatten(1)
        return self.head(self.hidden(x, self.codes, flags[:, 0]) if self.poso else self.hidden(x))


def with_flags(data: Data) -> Data:
    """Appends the two features to each row's ids."""
    median = data.train.duration.median()

    def flagged(rows: Rows) -> Rows:
        flags = torch.stack([rows.views == 0, rows.duration > median], 1)
        return replace(rows, ids=torch.cat([rows.ids, flags], 1))

    return Data(flagged(data.train), flagged(data.validation), flagged(data.test), data.field_sizes)


def shift(model: FlaggedMLP, rows: Rows, column: int) -> Tensor:
    """On the rows that have the feature, from turning it off."""

    def mask(batch: Rows) -> Rows:
        return replace(batch, ids=batch.ids.index_fill(1, torch.tensor(column), 0))

    return gatekern.activation_shift(model, rows[rows.ids[:, column] == 1], model.hidden, mask)


def main() -> None:
    parser = command_line.parser(__doc__)
    parser.add_argument("--plot", type=command_line.picture_file, default=Path("poso-shift.png"))
    arguments = parser.parse_args()
    data = with_flags(command_line.load(arguments.data))

    figure = Figure(figsize=(9, 5), layout="constrained")
    for poso, panels in enumerate(figure.subplots(2, len(FEATURES), sharex=True, sharey=True)):
        torch.manual_seed(arguments.seed)
        model = FlaggedMLP(data.num_ids, bool(poso))
        training.fit(model, data)
        for i, (feature, panel) in enumerate(zip(FEATURES, panels, strict=True)):
            column = len(kuairand.FIELDS) + i
            moved = shift(model, data.validation, column)
            share = data.train.ids[:, column].float().mean()
            title = f"{'POSO' if poso else 'MLP'}, {feature} ({share:.0%} of training rows)"
            print(f"{title}: mean shift {moved.abs().mean():.3g}")
            panel.bar(range(len(moved)), moved.numpy(), width=1)
            panel.set_title(title, fontsize=10)
    figure.supxlabel("neuron of the last hidden layer")
    figure.supylabel("shift in mean activation when masked")
    figure.savefig(arguments.plot, dpi=90)


if __name__ == "__main__":
    main()
