"""`quantize=int8` against llama.cpp's Q8_0, on the same weights: tokens a second in prefill and in decoding.

python benchmarks/llama_cpp.py [--model NAME] [--rows 1 16] [--programs FOLDER]

Both read random tokens, and neither uses speculative decoding. The model must have the layout of a Llama.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
import torch
from gpu import bandwidth
from tabulate import tabulate
from transformers import AutoModelForCausalLM

from sophia_eval.engine.load import LoadOptions, load
from sophia_eval.engine.native.runner import Runner
from sophia_eval.engine.native.sequence import Sequence
from sophia_eval.engine.sampling import likeliest

PROMPT, WRITTEN = 32, 16  # tokens in each row


def write_gguf(name: str, path: Path) -> None:
    """Only for timing: it has no vocabulary, and its heads are not permuted for llama.cpp's rotary positions."""
    network = AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    config, writer = network.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names, q8 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for ours, weight in network.named_parameters():
        theirs, values = names.get_name(ours, try_suffixes=(".weight",)), weight.detach().float().numpy()
        if values.ndim == 1:
            writer.add_tensor(theirs, values)
        else:
            writer.add_tensor(theirs, gguf.quantize(values, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def peer(program: str, weights: Path, rows: int) -> tuple[float, float]:
    sizes = {"-c": rows * 256, "-npp": PROMPT, "-ntg": WRITTEN, "-npl": rows, "-t": torch.get_num_threads()}
    command = [program, "-m", weights, "--output-format", "jsonl", *(str(x) for each in sizes.items() for x in each)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = json.loads(printed[printed.index("{") : printed.index("}") + 1])
    return found["speed_pp"], found["speed_tg"]


@torch.inference_mode()
def ours(runner: Runner, rows: int) -> tuple[float, float]:
    prompts = np.random.default_rng(0).integers(runner.model.config.vocab_size, size=(rows, PROMPT))
    sequences = [Sequence(each) for each in prompts.tolist()]
    with runner.session([PROMPT + WRITTEN + 1] * rows, 0.5) as session:

        def seconds_for(tokens: int) -> float:
            start = time.perf_counter()
            for _ in range(tokens):
                chosen = {}
                while waiting := [each for each in sequences if each.unread]:
                    passed = session.step(waiting, logits=True)
                    chosen.update(zip(passed.sequences, likeliest(passed.values), strict=True))
                for each in sequences:
                    each.append(chosen[each], None)
            return time.perf_counter() - start

        return rows * PROMPT / seconds_for(1), rows * WRITTEN / seconds_for(WRITTEN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--programs", help="the folder of llama.cpp's programs, if it is not on the PATH")
    options = parser.parse_args()
    if not (program := shutil.which("llama-batched-bench", path=options.programs)):
        parser.error("llama-batched-bench was not found: install llama.cpp, and name its folder with --programs")
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(options.model, weights := Path(folder, "q8_0.gguf"))
        runner, table = Runner(load(options.model, LoadOptions(quantize="int8"))), []
        for rows in options.rows:
            speeds = zip(("Prefill", "Decoding"), peer(program, weights, rows), ours(runner, rows), strict=True)
            table += [[work, rows, theirs, own, own / theirs] for work, theirs, own in speeds]
    columns = ["Work", "Rows", "llama.cpp, tokens/s", "Ours", "Times llama.cpp"]
    print(tabulate(table, columns, "github", floatfmt=("", "", ".1f", ".1f", ".2f")))
    limit = bandwidth(runner.model.device) / runner.model.parameters
    print(f"\nAt one byte a weight, this machine's memory allows one row at most {limit:.1f} tokens/s.")


if __name__ == "__main__":
    main()
