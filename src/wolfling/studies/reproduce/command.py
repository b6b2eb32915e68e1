"""`wolfling reproduce`."""

from enum import StrEnum
from typing import Annotated, Literal

import typer

from wolfling.lab import arguments
from wolfling.lab.data import Location
from wolfling.lab.report import Row, Section
from wolfling.lab.tasks import load_task
from wolfling.lab.tasks.images import mnist
from wolfling.lab.terminal import console
from wolfling.lab.training import check_device
from wolfling.studies.reproduce import fwadabound as fw
from wolfling.studies.reproduce import narrow_models
from wolfling.studies.reproduce.activations import run_activations
from wolfling.studies.reproduce.calibrated.study import run_pretrained
from wolfling.studies.reproduce.calibrated.teachers import RECIPES
from wolfling.studies.reproduce.gradient_sensitive import run_mnist
from wolfling.studies.reproduce.muon import PROTOCOLS, run_muon
from wolfling.studies.reproduce.muon_step import step_sections
from wolfling.studies.reproduce.normalized_factor import run_factors
from wolfling.studies.reproduce.reddi import run_reddi
from wolfling.studies.reproduce.regret import run_slopes
from wolfling.studies.reproduce.small_state import run_states
from wolfling.studies.reproduce.sparsity import CASES, RIVALS, run_sparsity
from wolfling.studies.reproduce.step_costs import GRADIENT, state_sizes, step_costs
from wolfling.studies.reproduce.study import Study
from wolfling.studies.reproduce.surfaces import surfaces_section
from wolfling.studies.reproduce.workloads import WORKLOADS

app = typer.Typer(no_args_is_help=True, help="Repeat the experiments of the two papers, and ours.")


class Budget(StrEnum):
    """How much of the FWAdaBound paper to run."""

    TIMING = "timing"
    NARROW = "narrow"
    REDUCED = "reduced"
    PAPER = "paper"


class Network(StrEnum):
    """The FWAdaBound paper's networks."""

    RESNET = "resnet"
    DENSENET = "densenet"
    LSTM1 = "lstm1"
    LSTM2 = "lstm2"
    LSTM3 = "lstm3"


@app.command()
def gradient_sensitive(
    seeds: arguments.Seeds = 5,
    data: arguments.Data = None,
    download: arguments.Download = False,
    out: arguments.Out = arguments.RESULTS,
    device: arguments.Device = "cpu",
) -> None:
    """Liu et al. 2021: three test functions, then seven optimizers and three bases on MNIST."""
    task = mnist(Location(data, download))
    study = Study("Reproduce gradient-sensitive", seeds, out, device)
    study.sections.append(surfaces_section())
    run_mnist(study, task)
    study.publish()


@app.command()
def fwadabound(
    budget: Annotated[
        Budget,
        typer.Option(
            help="Step times only; narrow networks too; the start of the published ones too; or"
            " all their 200 epochs."
        ),
    ] = Budget.REDUCED,
    network: Annotated[
        list[Network] | None, typer.Option(help="May be repeated.", show_default="all")
    ] = None,
    seeds: arguments.Seeds = 3,
    data: arguments.Data = None,
    download: arguments.Download = False,
    out: arguments.Out = arguments.RESULTS,
    device: arguments.Device = "cpu",
) -> None:
    """Wang et al. 2022: ResNet and DenseNet on CIFAR-10, and LSTMs on Penn Treebank."""
    where = Location(data, download)
    workloads = [WORKLOADS[name](where) for name in dict.fromkeys(network or Network)]
    study = Study(f"Reproduce FWAdaBound ({budget})", seeds, out, device)
    costs = {w.full.name: step_costs(w.full, study.store, device) for w in workloads}
    rows: list[Row] = [{"network": name, **cost} for name, cost in costs.items()]
    text = "Milliseconds at the published size and batch. All but the two FWAdaBounds project."
    study.sections.append(Section("Step times", text, rows))
    sizes: list[Row] = [{"network": w.full.name, **state_sizes(w.full)} for w in workloads]
    study.sections.append(Section("State", "Bytes a weight, at the published size.", sizes))
    study.settings |= {"networks": list(costs), "device": device}
    if budget is Budget.PAPER:
        hours = sum(
            fw.expected_hours(w, costs[w.full.name][GRADIENT] / 1e3, seeds) for w in workloads
        )
        console.print(f"Expect about {hours:,.0f} hours. Stop at any time; the command resumes.")
        fw.run_paper(study, workloads)
    elif budget is Budget.NARROW:
        fw.run_narrow(study, workloads)
    elif budget is Budget.REDUCED:
        fw.run_reduced(study, workloads)
    study.publish()


@app.command()
def normalized_factor(
    seeds: arguments.Seeds = 3,
    data: arguments.Data = None,
    download: arguments.Download = False,
    out: arguments.Out = arguments.RESULTS,
    device: arguments.Device = "cpu",
) -> None:
    """Try scale-free forms of the factor on MNIST, CIFAR-10 and Penn Treebank, with tuned rates."""
    study = Study("Reproduce normalized factor", seeds, out, device)
    run_factors(study, Location(data, download))
    study.publish()


@app.command()
def small_state(
    seeds: arguments.Seeds = 3,
    data: arguments.Data = None,
    download: arguments.Download = False,
    out: arguments.Out = arguments.RESULTS,
    device: arguments.Device = "cpu",
) -> None:
    """Train with fp32, bf16 and int8 state on MNIST, CIFAR-10, Penn Treebank and Fashion-MNIST."""
    study = Study("Reproduce small state", seeds, out, device)
    run_states(study, Location(data, download))
    study.publish()


@app.command()
def activations(
    seeds: arguments.Seeds = 3,
    data: arguments.Data = None,
    download: arguments.Download = False,
    out: arguments.Out = arguments.RESULTS,
    device: arguments.Device = "cpu",
) -> None:
    """Train with 4-bit activations on CIFAR-10 and Banking77."""
    study = Study("Reproduce activations", seeds, out, device)
    run_activations(study, Location(data, download))
    study.publish()


@app.command()
def pretrained(
    task: Annotated[
        list[str] | None,
        typer.Option(help=f"Of {', '.join(RECIPES)}. May be repeated.", show_default="all"),
    ] = None,
    one_shot: Annotated[bool, typer.Option(help="Against Wanda and SparseGPT.")] = True,
    distilled: Annotated[bool, typer.Option(help="Remove 80% of the blocks, and distill.")] = True,
    seeds: arguments.Seeds = 3,
    data: arguments.Data = None,
    download: arguments.Download = False,
    out: arguments.Out = arguments.RESULTS,
) -> None:
    """Compress trained models from unlabelled inputs, in one shot and by distillation."""
    study = Study("Reproduce pretrained", seeds, out)
    run_pretrained(study, Location(data, download), task or list(RECIPES), one_shot, distilled)
    study.publish()


@app.command()
def sparsity(
    task: Annotated[
        list[str] | None,
        typer.Option(help=f"Of {', '.join(CASES)}. May be repeated.", show_default="all"),
    ] = None,
    rival: Annotated[
        list[str] | None,
        typer.Option(help=f"Of {', '.join(RIVALS)}. May be repeated.", show_default="all"),
    ] = None,
    seeds: arguments.Seeds = 3,
    data: arguments.Data = None,
    download: arguments.Download = False,
    out: arguments.Out = arguments.RESULTS,
    device: arguments.Device = "cpu",
) -> None:
    """Compare Sparsity with gradual pruning and torchao's PAT, from scratch and pretrained."""
    study = Study("Reproduce sparsity", seeds, out, device)
    run_sparsity(study, Location(data, download), task or list(CASES), rival or list(RIVALS))
    study.publish()


@app.command()
def muon(
    task: Annotated[
        list[str] | None,
        typer.Option(help=f"Of {', '.join(PROTOCOLS)}. May be repeated.", show_default="all"),
    ] = None,
    seeds: arguments.Seeds = 3,
    data: arguments.Data = None,
    download: arguments.Download = False,
    out: arguments.Out = arguments.RESULTS,
    device: arguments.Device = "cpu",
) -> None:
    """Find how much sooner Muon and SpectralFWAdaBound reach tuned AdamW's score."""
    study = Study("Reproduce Muon", seeds, out, device)
    run_muon(study, Location(data, download), list(dict.fromkeys(task or PROTOCOLS)))
    study.publish()


@app.command()
def muon_step(out: arguments.Out = arguments.RESULTS, device: arguments.Device = "cpu") -> None:
    """Time the steps of Muon and SpectralFWAdaBound, and their compiling."""
    check_device(device)
    Study("Reproduce Muon step", 1, out, device, step_sections(device)).publish()


@app.command()
def channels(
    task: Annotated[Literal["mobilenet", "minilm"], typer.Argument(help="The model and data.")],
    accuracy: Annotated[bool, typer.Option(help="Train by each method.")] = True,
    speed: Annotated[bool, typer.Option(help="Weigh and time the shrunk model.")] = True,
    seeds: arguments.Seeds = 3,
    data: arguments.Data = None,
    download: arguments.Download = False,
    out: arguments.Out = arguments.RESULTS,
) -> None:
    """Remove channels, against Torch-Pruning and a narrow dense network."""
    loaded, case = load_task(task, data, download), narrow_models.CASES[task]
    study = Study(f"Reproduce channels ({task})", seeds, out)
    if accuracy:
        narrow_models.run_accuracy(study, loaded, case)
    if speed:
        narrow_models.run_speed(study, loaded, case)
    study.publish()


@app.command()
def regret(
    rounds: Annotated[int, typer.Option(min=80, max=10**6, help="The longest horizon.")] = 8_000,
    seeds: arguments.Seeds = 3,
    out: arguments.Out = arguments.RESULTS,
) -> None:
    """Both papers' theory: the growth of regret on convex problems, and Reddi's counterexample."""
    study = Study("Reproduce regret", seeds, out)
    run_slopes(study, rounds)
    run_reddi(study, periods=rounds // 10)
    study.publish()
