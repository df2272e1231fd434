"""Trains a click model on KuaiRand-Pure through gatekern's fused ops."""

import argparse
import json
import os
import statistics
from contextlib import redirect_stdout
from typing import Any

import command_line
import feature_search
import kuairand
import optimizers
import torch
import torch.distributed as dist
import training
from click_models import MODELS, WITHOUT_SAVE
from command_line import count, not_negative, output_file, picture_file

from gatekern.models import MultiFS, load


def parse_arguments() -> argparse.Namespace:
    parser = command_line.parser(__doc__)
    add = parser.add_argument
    add("--model", choices=list(MODELS), default="senet")
    add("--json", type=output_file, metavar="FILE", help="save the figures here")
    add("--save", type=output_file, metavar="FILE", help="save the last run's model here")
    add("--epochs", type=count, default=training.EPOCHS, help="validation AUC may stop it sooner")
    add("--batch-size", type=count, default=training.BATCH_SIZE, help="of all processes together")
    add("--lr", type=not_negative, help="default: 0.001, and for Adagrad 0.01")
    rule = parser.add_mutually_exclusive_group().add_argument
    rule("--optimizer", choices=optimizers.KINDS, default="adam", help="all but adam are sparse")
    rule("--shard", action="store_true", help="under torchrun: rowwise-adagrad on split tables")
    add("--runs", type=count, default=1, help="train from this many seeds in a row")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    multifs = parser.add_argument_group("with --model multifs")
    add = multifs.add_mutually_exclusive_group().add_argument
    add("--keep", type=command_line.share, default=feature_search.KEEP, help="the share of ids")
    add("--sparsity", type=not_negative, help="select by sign, under this L1 weight; 0 keeps all")
    add = multifs.add_argument
    add("--plot", type=picture_file, metavar="FILE", help="draw what the last run kept")
    add("--compact", type=output_file, metavar="FILE", help="save the last run's compact model")
    arguments = parser.parse_args()
    if (arguments.plot or arguments.compact) and arguments.model != "multifs":
        parser.error("--plot and --compact need --model multifs")
    if arguments.save and arguments.model in WITHOUT_SAVE:
        parser.error(f"--save needs one of gatekern's models, and {arguments.model} is built here")
    if arguments.shard and not dist.is_torchelastic_launched():
        parser.error("--shard needs torchrun")
    arguments.optimizer = training.SHARDED if arguments.shard else arguments.optimizer
    if arguments.lr is None:
        arguments.lr = training.ADAGRAD_LR if "adagrad" in arguments.optimizer else training.LR
    return arguments


def field_gates(model: Any, rows: kuairand.Rows) -> dict[str, dict[str, float]]:
    gates = model[1].importances(model[0](rows.inputs))
    columns = kuairand.FIELDS, gates.mean(0).tolist(), (gates == 0).float().mean(0).tolist()
    return {
        name: {"mean": mean, "zero_share": zeros}
        for name, mean, zeros in zip(*columns, strict=True)
    }


def report_selection(arguments: argparse.Namespace, model: MultiFS) -> dict[str, Any]:
    selection = model.selection()
    print(f"\n{selection}\n{selection.share:.1%} of ids kept. Scenarios are tabs {kuairand.TABS}.")
    if arguments.plot:
        feature_search.plot(selection, arguments.plot)
    if arguments.compact:
        compact = model.compact()  # on every rank, as the table may be sharded
        if training.place()[0] == 0:
            compact.save(arguments.compact)
    return {"kept_share": selection.share, "kept_by_field": selection.per_field()}


def save(arguments: argparse.Namespace, model: Any, rows: kuairand.Rows) -> dict[str, Any]:
    """Writes the model's file, and compares what it predicts with what the live model does."""
    live, whole = training.predict(model, rows), training.whole(model)  # every rank takes part
    if training.place()[0] != 0:
        return {}
    whole.save(arguments.save)
    loaded = training.predict(load(arguments.save).to(arguments.device), rows)
    difference = float((loaded - live).abs().max())
    print(f"\nsaved {arguments.save}: loaded again, its test logits differ by {difference:.1e}")
    return {"saved_test_auc": training.auc(rows.click, loaded[:, 0]), "saved_error": difference}


def show(figures: dict[str, Any]) -> None:
    aucs = {"test AUC": figures["test_auc"], "  cold users": figures["cold_user_auc"]}
    aucs |= {f"  scenario (tab) {tab}": value for tab, value in figures["scenario_auc"].items()}
    aucs |= {f"test AUC of {label}": value for label, value in figures["task_auc"].items()}
    print()
    for label, value in aucs.items():
        print(f"{label:<24}{'needs both labels' if value is None else f'{value:.4f}'}")
    print(f"{'test log loss':<24}{figures['test_log_loss']:.4f}")
    print(f"{'predicted / real clicks':<24}{figures['calibration']:.3f}")
    print(f"{'samples per second':<24}{figures['samples_per_second']:,.0f}")
    if "field_gates" in figures:
        print(f"\n{'field':<24}{'mean gate':>10}{'zeros':>8}")
        for name, gate in figures["field_gates"].items():
            print(f"{name:<24}{gate['mean']:>10.3f}{gate['zero_share']:>8.1%}")


def run(arguments: argparse.Namespace, data: kuairand.Data, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    model = MODELS[arguments.model](data.fields).to(arguments.device)
    figures: dict[str, Any] = {"model": arguments.model, "seed": seed}
    steps = arguments.batch_size, arguments.lr, arguments.optimizer
    if isinstance(model, MultiFS) and arguments.sparsity is not None:
        feature_search.keep_by_penalty(model, data, arguments.sparsity, *steps)
    elif isinstance(model, MultiFS):
        feature_search.search(model, data, *steps)
        feature_search.keep_best(model, data, arguments.keep)
    figures |= training.fit(model, data, arguments.epochs, *steps)
    figures |= training.test_figures(model, data.test)
    if arguments.model == "senet":
        figures["field_gates"] = field_gates(model, data.test)
    if isinstance(model, MultiFS):
        figures |= report_selection(arguments, model)
    show(figures)
    if arguments.save:
        figures |= save(arguments, model, data.test)
    return figures


def summary(runs: list[Any]) -> dict[str, Any]:
    figures = {"model": runs[0]["model"], "runs": runs}
    print(f"\nmean (lowest to highest) of {len(runs)} seeds")
    for name in ("test_auc", "cold_user_auc", "test_log_loss", "calibration", "kept_share"):
        values = [each.get(name) for each in runs]
        if None not in values:
            figures |= {name: statistics.mean(values), f"{name}_range": [min(values), max(values)]}
            print(f"{name:<24}{figures[name]:.4f} ({min(values):.4f} to {max(values):.4f})")
    return figures


def train(arguments: argparse.Namespace) -> None:
    data = command_line.load(arguments.data)
    splits = [rows.to(arguments.device) for rows in (data.train, data.validation, data.test)]
    data = kuairand.Data(splits[0], splits[1], splits[2], data.fields)
    print(
        "{:,} training, {:,} validation and {:,} test rows".format(*map(len, splits)),
        f"over {sum(field.num_values + 1 for field in data.fields):,} ids",
    )

    runs = [run(arguments, data, arguments.seed + i) for i in range(arguments.runs)]
    figures = runs[0] if len(runs) == 1 else summary(runs)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


def train_as_rank(arguments: argparse.Namespace) -> None:
    """Under torchrun, only rank 0 prints and writes files."""
    if dist.get_rank() == 0:
        return train(arguments)
    arguments.json = arguments.plot = None
    with redirect_stdout(None):
        train(arguments)


def main() -> None:
    arguments = parse_arguments()
    if not dist.is_torchelastic_launched():
        return train(arguments)
    on_gpus = arguments.device == "cuda"
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train_as_rank(arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
