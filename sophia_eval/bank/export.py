"""One of a bank's vectors as a GGUF control vector, the format of llama.cpp, repeng and EasySteer."""

import tempfile
from pathlib import Path

import gguf

from sophia_eval.bank.store import Bank
from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.reasoning.states import unit
from sophia_eval.store import files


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
