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
    generated, offsets, vector, closed, cuts, overruns = [], {}, None, 0, [0], 0
    while True:
        logits, outputs = block_outputs(target, request.prompt + generated, offsets)
        generated.append(int(logits[-1].argmax()))
        if generated[-1] in target.end_tokens or len(generated) == request.max_tokens:
            return generated, len(offsets), overruns
        text = target.tokenizer.decode(generated)
        whole = (
            text
            if not text.endswith("\ufffd")
            else next(
                each
                for size in range(len(generated), -1, -1)
                if not (each := target.tokenizer.decode(generated[:size])).endswith("\ufffd")
            )
        )
        spans = segment(whole, bank.rules, thinking=False)
        ended = []
        for start, _ in spans[closed + 1 :]:  # a piece ends before the token that holds the marker's first letter
            letter = start + whole[start:].startswith(" ")
            ended.append(
                (
                    next(
                        at for at in range(len(generated)) if len(target.tokenizer.decode(generated[: at + 1])) > letter
                    ),
                    True,
                )
            )
        if _overran(generated, [cuts[-1], *(token for token, _ in ended)][-1], whole, bank.rules):
            ended.append((len(generated) - 1, False))
        for token, closes in ended:
            cuts.append(max(token, cuts[-1]))
            closed, overruns = closed + closes, overruns + (not closes)
            if recipe == "paper":
                steps = [whole[start:end] for start, end in spans[:closed]]
                vector = _paper(bank, embedder, request.question, steps) if closes else None
            else:
                repeats = _repeats(bank, outputs[bank.layers[0] - 1][len(request.prompt) :], cuts)
                vector = "finish" if repeats or (vector and closes) else None
        if vector:
            directions = zip(bank.layers, torch.from_numpy(bank.vectors[vector]), strict=True)
            alpha = sign * bank.recipes[recipe].alpha
            offsets[len(request.prompt) + len(generated) - 1] = {layer: alpha * v / v.norm() for layer, v in directions}
