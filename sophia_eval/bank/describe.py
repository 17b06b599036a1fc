"""What `build` prints about a bank."""

from tabulate import tabulate

from sophia_eval.bank.store import Bank

_MOSTLY_ONE_STATE = 0.5


def describe(bank: Bank) -> str:
    summary, finish = bank.summary, bank.summary["finish"]
    rows = [
        [
            f"C{state}",
            *(row[key] for key in ("size", "mean_step", "crossers", "stayers")),
            "yes" if f"exit.{state}" in bank.vectors else "missing",
            row["separation"],
            sum(prefix.state == state for prefix in bank.prefixes),
            " ".join(
                f"C{name.rpartition('.')[2]}" for name in sorted(bank.vectors) if name.startswith(f"goto.{state}.")
            ),
        ]
        for state, row in enumerate(summary["states"])
    ]
    columns = ["State", "Steps", "Mean step", "Crossers", "Stayers", "Vector", "Unseen AUC", "Prefixes", "goto targets"]
    lines = [
        f"Bank {bank.hash}: {bank.target.name} on {bank.dataset}, layers {bank.layers[0]}-{bank.layers[-1]}",
        "",
        tabulate(rows, columns, "github", floatfmt=".2f", missingval="-"),
        "",
        f"paper: the gate would fire at {summary['gate_rate']:.0%} of markers; {_alpha(summary['calibration'])}.",
    ]
    if "finish" in bank.vectors:
        caught, touched = ("{} of {}".format(*finish[key]) for key in ("cut_off_caught", "sound_touched"))
        lines.append(
            f"finish: at similarity {bank.threshold:.3f} the gate would fire in {caught} cut-off and {touched} sound "
            f"development traces; {_alpha(summary['finish_calibration'])}."
        )
    else:
        lines.append(f"finish: no vector, from {finish['concluding']} concluding and {finish['going_on']} other steps.")
    if (summary["one_state_traces"] or 0) > _MOSTLY_ONE_STATE:
        lines.append(
            f"{summary['one_state_traces']:.0%} of traces with three steps or more never leave one state: "
            "these states follow the problem's topic more than the reasoning."
        )
    if summary["windowed"]:
        lines.append(f"{summary['windowed']} passes over a trace outran a model's context, and were read in windows.")
    return "\n".join(lines)


def _alpha(calibration: dict) -> str:
    source = f"calibrated on {calibration['prefixes']} prefixes" if calibration["prefixes"] else "not calibrated"
    return f"alpha {calibration['alpha']} ({source})"
