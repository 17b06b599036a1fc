"""From each stored format to the next, on plain JSON. Files are upgraded in memory, and never rewritten."""

from typing import Any

from sophia_eval.reasoning.thinking import answer_start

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
