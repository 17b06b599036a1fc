"""Eq. 4-9 written as plainly as possible: no cache, no batch, the whole text read again for every token."""

import numpy as np
import torch

from sophia_eval.steps import segment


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


def steer(target, embedder, bank, request, sign):
    """The tokens of a response, and the positions that were patched."""
    generated, offsets, offset, closed = [], {}, None, 0
    while True:
        logits, _ = block_outputs(target, request.prompt + generated, offsets)
        generated.append(int(logits[-1].argmax()))
        if generated[-1] in target.end_tokens or len(generated) == request.max_tokens:
            return generated, len(offsets)
        text = target.tokenizer.decode(generated)
        steps = [text[start:end] for start, end in segment(text, bank.rules, thinking=False)][:-1]
        if len(steps) > closed:
            closed, offset = len(steps), None
            scaled = (features(embedder, request.question, steps) - bank.states.scale.mean) / bank.states.scale.std
            states = [int(np.linalg.norm(row - bank.states.centroids, axis=1).argmin()) for row in scaled]  # Eq. 8
            if len(states) > 1 and states[-1] == states[-2]:
                vectors = torch.from_numpy(bank.vectors[f"exit.{states[-1]}"])
                offset = {
                    layer: sign * bank.alpha * v / v.norm() for layer, v in zip(bank.layers, vectors, strict=True)
                }
        if offset:
            offsets[len(request.prompt) + len(generated) - 1] = offset
