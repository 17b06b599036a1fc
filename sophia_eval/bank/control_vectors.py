"""Writing and reading GGUF control vectors, the format of llama.cpp, repeng and EasySteer."""

import re
import tempfile
from pathlib import Path

import gguf
import numpy as np

from sophia_eval.bank.recipes import RECIPES
from sophia_eval.bank.recipes.gguf import ControlVector
from sophia_eval.bank.store import Bank, Fitted
from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.reasoning.states import Array, unit
from sophia_eval.store import files
from sophia_eval.store.identity import ModelId


def export(bank: Bank, vector: str, out: Path, overwrite: bool = False) -> None:
    """`direction.N` is added to the output of block N, counted from 0, and has length one."""
    require_choice("vector", vector, bank.vectors)
    if 0 in bank.layers:
        raise SophiaError("a control vector cannot hold layer 0: build the bank with --layers from 1")
    if out.exists() and not overwrite:
        raise SophiaError(f"{out} exists: choose another --out, or pass --overwrite")
    with tempfile.TemporaryDirectory() as scratch:
        writer = gguf.GGUFWriter(Path(scratch) / "vector", "controlvector")
        writer.add_string("controlvector.model_hint", bank.target.name)
        writer.add_uint32("controlvector.layer_count", len(bank.layers))
        for layer, direction in zip(bank.layers, unit(bank.vectors[vector]), strict=True):
            writer.add_tensor(f"direction.{layer}", direction)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        files.write_bytes(out, (Path(scratch) / "vector").read_bytes())


def _floats(tensor: gguf.ReaderTensor) -> Array:
    return tensor.data if tensor.data.dtype.kind == "f" else gguf.dequantize(tensor.data, tensor.tensor_type)


def read(path: Path) -> Bank:
    """A bank for the recipe `gguf`. It names no weights, dataset or prompt, so only its shape can be checked."""
    if not path.is_file():
        raise SophiaError(f"there is no file {path}: name a GGUF control vector, or a bank's folder")
    with files.parsing(path):
        tensors = [each for each in gguf.GGUFReader(path).tensors if re.fullmatch(r"direction\.\d+", each.name)]
        if not tensors:
            raise SophiaError(f"{path} has no tensor named direction.N: name a control vector, and not a model")
        by_layer = {int(each.name.partition(".")[2]): _floats(each) for each in tensors}
        layers = tuple(sorted(by_layer))
        fitted = Fitted(1.0, {ControlVector.name: np.stack([by_layer[layer].ravel() for layer in layers])})
        return Bank(
            *(ModelId(path.name, ""), "", "", layers, {ControlVector.name: fitted}),
            settings={"prefixes": 0},
            unsupported=dict.fromkeys(RECIPES, "it is a control vector: choose the recipe gguf"),
        )
