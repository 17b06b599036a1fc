"""A model is known by its checkpoint."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from sophia_eval.bank.presets import DEMO_MODEL
from sophia_eval.bank.shelf import Shelf
from sophia_eval.engine.checkpoint import Checkpoint
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.load import LoadOptions, load, read_id
from sophia_eval.engine.model import Model
from sophia_eval.errors import SophiaError
from sophia_eval.harness.model import SophiaLM


@pytest.fixture
def folder(tmp_path):
    tiny.save(tiny.model(), tmp_path / "model")
    return tmp_path / "model"


def fingerprint(folder):
    return read_id(str(folder), LoadOptions()).fingerprint


def test_every_precision_and_layout_is_one_model(folder, tmp_path):
    found = {fingerprint(folder), tiny.model().id.fingerprint}
    for options in (LoadOptions(dtype="float16"), LoadOptions(dtype="bfloat16"), LoadOptions(quantize="int8")):
        found.add(load(str(folder), options).id.fingerprint)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
    found.add(Model(theirs, tiny.model().tokenizer, "theirs").id.fingerprint)
    tiny.model().network.bfloat16().save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    assert len(Checkpoint.find(str(tmp_path / "shards")).files) > 1
    assert found | {fingerprint(tmp_path / "shards")} == {fingerprint(folder)}


def other_head(weights, config):
    weights["lm_head.weight"] = weights["lm_head.weight"].flip(0)


def swapped_layers(weights, config):
    weights.update(
        {
            name.replace(".1.", ".2.") if ".1." in name else name.replace(".2.", ".1."): weights[name]
            for name in list(weights)
        }
    )


def one_weight(weights, config):
    weights["model.embed_tokens.weight"][7, 3] += 1


def other_rotary_base(weights, config):
    config["rope_parameters"]["rope_theta"] *= 2


@pytest.mark.parametrize("change", [other_head, swapped_layers, one_weight, other_rotary_base])
def test_any_change_is_another_model(folder, change):
    before, weights = fingerprint(folder), load_file(folder / "model.safetensors")
    weights, config = (
        {name: each.clone() for name, each in weights.items()},
        json.loads((folder / "config.json").read_text()),
    )
    change(weights, config)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    assert fingerprint(folder) != before


def test_a_model_changed_after_loading_is_not_its_checkpoint(folder):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    theirs.lm_head.weight.data = theirs.lm_head.weight.data + 1
    assert Model(theirs, tiny.model().tokenizer, str(folder)).id.fingerprint != fingerprint(folder)


def test_a_mirror_finds_the_banks_that_ship_and_an_altered_copy_does_not(tmp_path):
    source = Checkpoint.find(DEMO_MODEL).files[0].parent
    transformers.AutoTokenizer.from_pretrained(DEMO_MODEL)
    mirror = shutil.copytree(
        source, tmp_path / DEMO_MODEL.split("/")[1], ignore=shutil.ignore_patterns("onnx", "*.bin")
    )
    assert Shelf(None, "someone/" + mirror.name)["starter"].target.same(load(str(mirror)).id)
    config = json.loads((mirror / "config.json").read_text())
    (mirror / "config.json").write_text(json.dumps(config | {"rope_theta": 5000}))
    with pytest.raises(SophiaError, match=f"belongs to the model {DEMO_MODEL}"):
        SophiaLM(str(mirror))
    assert SophiaLM(str(mirror), condition="greedy").get_model_info()["sophia"]["condition"] == "greedy"


def test_a_model_that_ships_only_with_a_vision_tower_is_steered(tmp_path):
    words = tiny.tokenizer()
    text = tiny.SHAPE | {"model_type": "mistral", "vocab_size": len(words), "head_dim": 8, "sliding_window": None}
    vision = {
        "model_type": "pixtral",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.Mistral3Config(
        text_config=text, vision_config=vision, image_token_index=words.pad_token_id, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_config(config).bfloat16()
    network.save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)
    for generator in (
        SteeredGenerator.from_pretrained(str(tmp_path)),
        SophiaLM(str(tmp_path), condition="greedy").generator,
    ):
        bank = tiny.bank(generator.model, generator.model)
        [made] = SteeredGenerator(generator.model, generator.model).generate(["?"], "starter", bank, max_tokens=150)
        assert generator.backend.runner.paged
        assert made.steered_tokens


def test_key_heads_that_vary_by_layer_as_in_gemma_4_31b(tmp_path):
    shape = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
    model = tiny.model("gemma4", hidden_size_per_layer_input=0, **shape)
    generator = SteeredGenerator.from_pretrained(tiny.save(model, tmp_path))
    assert generator.model.id.fingerprint == model.id.fingerprint
    assert generator.backend.runner.paged
