"""Eq. 4-9 and `finish` as plainly as possible: no cache, no batch, the whole text read again for every token."""

import re
from itertools import pairwise

import numpy as np
import torch
from scipy.spatial.distance import cosine

from sophia_eval.reasoning.steps import segment


def features(embedder, question, steps):
    """Eq. 4, from one pass over the question and all steps."""
    parts = [embedder.tokenizer.encode(question, special=True), *map(embedder.tokenizer.encode, steps)]
    with torch.no_grad():
        hidden = embedder.decoder(
            input_ids=torch.tensor([[token for part in parts for token in part]])
        ).last_hidden_state
    return np.stack([rows.mean(0).numpy() for rows in hidden[0].split([len(part) for part in parts])[1:]])


def block_outputs(model, tokens, offsets):
    """Logits and each block's own output, with Eq. 9 applied at the positions in `offsets`."""
    outputs = {}

    def hook(layer):
        def patch(block, inputs, hidden):
            outputs[layer] = hidden[0]
            hidden = hidden.clone()
            for position, by_layer in offsets.items():
                if layer in by_layer:
                    hidden[0, position] += hidden[0, position].norm() * by_layer[layer]
            return hidden

        return patch

    handles = [block.register_forward_hook(hook(layer)) for layer, block in enumerate(model.blocks)]
    with torch.no_grad():
        logits = model.network(torch.tensor([tokens]), use_cache=False).logits[0]
    for handle in handles:
        handle.remove()
    return logits, outputs


def _overran(tokens, start, text, rules):
    """Whether the open step, which starts at this token, has just passed its cap. Its pieces are as long as that."""
    sentence = re.split(r"[.!?]\s+|\n\s*", text)
    may_be_marker = (
        len(sentence) > 1 and sentence[-1] and any(each.startswith(sentence[-1]) for each in rules.plain_markers)
    )
    return len(tokens) - start > rules.plain_cap and not may_be_marker


def _paper(bank, embedder, question, steps):
    fitted = bank.recipes["paper"]
    scaled = (features(embedder, question, steps) - fitted.arrays["feature.mean"]) / fitted.arrays["feature.std"]
    states = [int(np.linalg.norm(row - fitted.arrays["centroids"], axis=1).argmin()) for row in scaled]  # Eq. 8
    return f"exit.{states[-1]}" if len(states) > 1 and states[-1] == states[-2] else None


def _repeats(bank, residuals, cuts):
    """Whether the last piece is as like an earlier one as the threshold asks."""
    fitted = bank.recipes["finish"]
    pieces = [residuals[start:end] for start, end in pairwise(cuts)]
    means = [torch.nn.functional.normalize(rows, dim=-1).mean(0).numpy() for rows in pieces if len(rows) >= 4]
    scaled = [(mean - fitted.arrays["probe.mean"]) / fitted.arrays["probe.std"] for mean in means]
    cosines = [1 - cosine(scaled[-1], earlier) for earlier in scaled[:-1]]
    return len(pieces[-1]) >= 4 and max(cosines, default=-1) >= fitted.settings["threshold"]


def steer(target, embedder, bank, request, recipe, sign):
    """The tokens of a response, how many were steered, and how many times a step overran."""
    decode, head = target.tokenizer.decode, len(request.prompt)
    generated, offsets, vector, cuts, overruns, spent, steered = [], {}, None, [0], 0, 0, 0
    steps, start, reopened = [], 0, False  # the closed steps, and where the open one starts in the text
    while True:
        logits, outputs = block_outputs(target, request.prompt + generated, offsets)
        generated.append(int(logits[-1].argmax()))
        spent += 1
        if generated[-1] in target.traits.end_tokens or spent == request.max_tokens:
            return generated, steered, overruns
        whole = next(
            text for size in range(len(generated), -1, -1) if not (text := decode(generated[:size])).endswith("\ufffd")
        )
        opening = re.match(r"[\W_]*" if reopened else "", whole[start:]).end() + start
        ended = []
        for at, _ in segment(whole[opening:], bank.rules, thinking=False)[1:]:
            letter = opening + at + whole[opening + at :].startswith(" ")
            # A piece ends before the token that holds the marker's first letter.
            token = next(size for size in range(len(generated)) if len(decode(generated[: size + 1])) > letter)
            ended.append((token, whole[start : opening + at]))
            start, reopened = opening + at, False
        if _overran(generated, [cuts[-1], *(token for token, _ in ended)][-1], whole[opening:], bank.rules):
            ended.append((len(generated) - 1, None))
        before = vector
        for token, step in ended:
            cuts.append(max(token, cuts[-1]))
            steps += [] if step is None else [step]
            overruns += step is None
            if recipe == "paper":
                vector = None if step is None else _paper(bank, embedder, request.question, steps)
            else:
                repeats = _repeats(bank, outputs[bank.layers[0] - 1][head:], cuts)
                vector = "finish" if repeats or (vector and step is not None) else None
        if recipe == "paper" and vector and vector != before and cuts[-1] > cuts[-2]:  # the marker is taken back
            del generated[cuts[-1] :]
            offsets = {at: each for at, each in offsets.items() if at < head + len(generated)}
            start, reopened = len(decode(generated)), True
        if vector:
            directions = zip(bank.layers, torch.from_numpy(bank.vectors[vector]), strict=True)
            alpha = sign * bank.recipes[recipe].alpha
            offsets[head + len(generated) - 1] = {layer: alpha * v / v.norm() for layer, v in directions}
            steered += 1
