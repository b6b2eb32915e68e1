"""Reddi's counterexample, on which Adam converges to the worst point."""

import wolfling as wf
from wolfling.lab import online, schedules
from wolfling.lab.contenders import Contender
from wolfling.lab.report import Row, Section, draw_curves, panels
from wolfling.studies.reproduce.games import PARTS, Problem, frank_wolfe
from wolfling.studies.reproduce.study import Study


def run_reddi(study: Study, periods: int) -> None:
    """Show where each optimizer goes, in this many periods of 101 rounds."""
    problem, rounds = Problem("Reddi", online.reddi(), 2, 1010), 101 * periods
    betas = (0.9, 0.99)
    adam = {"lr": 0.5, "betas": betas, "method": "project"}
    players = [
        Contender("Adam", wf.Adam, adam, schedules.inverse_sqrt),
        frank_wolfe("FWAdaBound, η = 4e-4", 4e-4, betas=betas),
        frank_wolfe("as printed, η = 4e-4", 4e-4, betas=betas, safeguards=False),
        frank_wolfe("FWAdaBound, the theory's η", problem.eta(rounds), betas=betas),
        frank_wolfe("FWAdaBound, default η", 0.2, betas=betas),
    ]
    games = {player.name: problem.play(player, rounds, 0, study.store) for player in players}
    study.settings["Reddi rounds"], study.data["Reddi"] = rounds, games

    figure, [axes] = panels(1)
    ends = [rounds * part / PARTS for part in range(1, PARTS + 1)]
    curves = {name: [(ends, game["means"])] for name, game in games.items()}
    draw_curves(axes, curves, xlabel="round", ylabel="x")
    rows: list[Row] = [
        {"optimizer": name, "final x": game["means"][-1], "regret a round": game["regret"] / rounds}
        for name, game in games.items()
    ]
    text = f"{rounds:,} rounds from 0, with x averaged over each {PARTS}th. The best point is −1."
    study.sections.append(Section("Reddi's counterexample", text, rows, figure))
