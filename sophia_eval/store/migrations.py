"""From each stored format to the next, on plain JSON. Files are upgraded in memory, and never rewritten."""

from dataclasses import asdict, replace
from typing import Any

from sophia_eval.reasoning.thinking import answer_start
from sophia_eval.store.arms import GREEDY, StoredArm, names

Json = dict[str, Any]

# The checkpoints behind the format-1 banks that shipped: by revision and sampled fingerprint, the whole one.
_CHECKPOINTS = {
    ("12fd25f77366fa6b3b4b768ec3050bf629380bac", "2847f080abe7f3f3"): "af01c812dc6303aa",
    ("93efa2f097d58c2a74874c7e644dbc9b0cee75a2", "fef0abb40737696e"): "1b7b53c258700ca2",
    ("31b70e2e869a7173562077fd711b654946d38674", "2e8434cf563ad653"): "e9cdfdb63166af6f",
}
# A bank of format 2 knows a user's recipe by one hash over its files and these, as they then were.
RECIPE_FILES_OF_FORMAT_2 = {
    "sophia_eval.bank.recipes.base": "a47a7041a64bc0ce210b7620258261783d97ac2837142fe7359032ffd1d26dc8",
    "sophia_eval.bank.recipes.conclude": "d0ab1ffede33174ed8f6be5acf71487d3f318a3f6ec87810b99d7fa52dae700d",
    "sophia_eval.bank.recipes.finish": "cdb30ff149147782e66243c7d1f083da691d49d34869f0572d4265efb4e31732",
    "sophia_eval.bank.recipes.gguf": "d052da0320e28b05c3e4556af6c84ae24185c4bdda38db7dd54dce56243e206d",
    "sophia_eval.bank.recipes.paper": "16c83f5831fde6c127bdfc893333ae0e0e53cabfe9afd0433167b34969944990",
    "sophia_eval.bank.recipes.seal": "9424b244e58ad4f6c08ddc5b53cfe6e366a2f24bfeb3465c9b7842da2ee8fb4c",
}
_FEATURE_ARRAYS = ["feature.mean", "feature.std", "centroids"]
_PROBE_ARRAYS = ["probe.mean", "probe.std"]


def _model(old: Json) -> Json:
    sample = old["fingerprint"]
    return old | {"fingerprint": _CHECKPOINTS.get((old["revision"], sample), sample), "sample": sample}


def _rules(old: Json) -> Json:
    """One length was both the piece and the cap."""
    markers = {key: old[key] for key in ("thinking_markers", "plain_markers")}
    return markers | {"thinking_piece": old["thinking_cap"], "plain_piece": old["plain_cap"]}


def traces_1_to_2(old: Json) -> Json:
    dtype = old["dtype"] and old["dtype"].removeprefix("torch.")
    return old | {"model": old["model"] and _model(old["model"]), "rules": _rules(old["rules"]), "dtype": dtype}


def bank_1_to_2(old: Json) -> Json:
    """`old` also lists the names of its `arrays`. Its steps keep their caps, so that its results stay as they were."""
    summary = dict(old["summary"])
    vectors = [name for name in old["arrays"] if name not in (*_FEATURE_ARRAYS, *_PROBE_ARRAYS, "finish")]
    finish = {
        "alpha": old["finish_alpha"],
        "vectors": ["finish"] if "finish" in old["arrays"] else [],
        "arrays": _PROBE_ARRAYS,
        "settings": {"threshold": old["threshold"]},
        "summary": summary.pop("finish", {}) | {"calibration": summary.pop("finish_calibration", {})},
        "prefixes": old["finish_prefixes"],
    }
    windowed = summary.pop("windowed", 0)
    paper = {"alpha": old["alpha"], "vectors": vectors, "arrays": _FEATURE_ARRAYS, "summary": summary}
    kept = ("dataset", "prompt", "max_tokens", "layers", "seed", "questions", "settings")
    return {key: old[key] for key in kept} | {
        "target": _model(old["target"]),
        "embedder": _model(old["embedder"]),
        "rules": old["rules"] | _rules(old["rules"]) | {"fewest_distinct": 0},
        "question_keys": "stem",
        "windowed": windowed,
        "recipes": {"paper": paper | {"prefixes": old["prefixes"]}, "finish": finish},
    }


def bank_2_to_3(old: Json) -> Json:
    """Each vector's support is now kept under its name. It was known only for the ways out of states."""
    for fitted in old["recipes"].values():
        rows = {f"exit.{state}": row for state, row in enumerate(fitted["summary"].get("states", ()))}
        if support := {name: row for name, row in rows.items() if name in fitted["vectors"]}:
            fitted["summary"]["vectors"] = {
                name: {"toward": row["crossers"], "away": row["stayers"], "separation": row["separation"]}
                for name, row in support.items()
            }
    return old


def _settings(old: Json) -> Json:
    return old | {"model": _model(old["model"]), "grader": 1}


def run_1_to_2(old: Json) -> Json:
    """Both of a run's files: its results, and the settings that it was started with."""
    if "answers" not in old:
        return {"settings": _settings(old)}
    for answer in old["answers"]:
        made = answer["generation"]
        made["answer_start"] = answer_start(made["text"], opened=made["thinking"])
    return old | {"settings": _settings(old["settings"])}


def record_1_to_2(old: Json) -> Json:
    return old | {"settings": _settings(old["settings"])}


_SHARED = ("model", "dtype", "dataset", "questions", "prompt", "max_tokens", "quantize", "delimiters", "stop")
_MARKED = ("sampling", "samples", "grader", "metric", "marking")
_MAIN_SETTINGS: dict[str, tuple[str, type, Json]] = {  # with the defaults of the baselines that have one
    "budget": ("cap", int, {"cap": None, "cue": ""}),
    "deer": ("confidence", float, {"confidence": 0.95}),
    "penalty": ("strength", float, {"strength": 1.1}),
}


def run_2_to_3(old: Json) -> Json:
    """A run or a record. Its settings were those of its first recipe, and its arms were named by condition."""
    settings = old["settings"]
    setup = {name: settings[name] for name in (*_SHARED, *_MARKED) if name in settings}
    if stopping := settings.get("stopping"):
        setup |= {"context": stopping[0], "end_tokens": stopping[1:]}
    rows = {kind: old[kind] for kind in ("answers", "replays") if kind in old}
    used = [("answers", name) for name in settings["conditions"] if rows.get("answers", True)]
    used += dict.fromkeys(("replays", row["condition"]) for row in rows.get("replays", ()))
    arms = {(kind, name): _arm(settings, name, kind == "replays") for kind, name in used}
    distinct = {arm.identity: arm for arm in arms.values()}
    renamed = dict(zip(distinct, names(list(distinct.values())), strict=True))
    for kind, table in rows.items():
        # Greedy's replays stood once for each alpha of a sweep, and now stand once.
        kept = {arm.identity: name for (own, name), arm in reversed(arms.items()) if own == kind}.values()
        rows[kind] = [
            row | {"condition": renamed[arms[kind, row["condition"]].identity]}
            for row in table
            if row["condition"] in kept
        ]
    stored = {renamed[identity]: asdict(arm) for identity, arm in distinct.items()}
    return old | rows | {"setup": setup, "arms": stored, "shard": settings.get("shard")}


def _arm(settings: Json, name: str, replayed: bool) -> StoredArm:
    condition, _, variant = name.partition("@")
    method, _, value = condition.partition(":")
    if condition == "greedy" and not replayed:
        return GREEDY
    if condition not in ("greedy", "random", "negative", "global", "sophia", "cut"):
        main, kind, own = _MAIN_SETTINGS.get(method, ("", str, {}))
        own = {"seed": settings["seed"]} if method == "sampling" else own
        return StoredArm(method, method, settings=own | ({main: kind(value)} if value else {}), main=main * bool(value))
    step = settings | settings.get("variants", {}).get(variant, {})
    recipe, layers = step["recipe"], step["layers"]
    own = {"min_dwell": step["min_dwell"]} if step["states"] else {}
    own |= {} if step["target"] is None else {"target": step["target"]}
    if condition not in ("greedy", "cut"):
        unbroken = len(layers) > 1 and len(layers) == layers[-1] - layers[0] + 1
        own |= {
            "alpha": step["alpha"],
            "layers": f"{layers[0]}-{layers[-1]}" if unbroken else "+".join(map(str, layers)),
        }
        own |= {"seed": step["seed"]} if condition == "random" else {}
    source = settings.get("arms", {}).get(name, {}).get("source") if ":" in recipe else None
    arm = StoredArm(recipe, recipe, f"1.{source}" if source else "1", own, condition, step["bank"], bank=step["bank"])
    described = {"states": step["states"], "transferred_from": step.get("transferred_from")}
    return replace(arm, main="target" * ("target" in own), prefixes=step["prefixes"] * replayed, **described)
