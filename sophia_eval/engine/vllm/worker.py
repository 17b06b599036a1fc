"""The worker that vLLM starts on each device: its own, with hooks on the blocks and a ledger of our rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.platforms import current_platform

from sophia_eval.engine.patching import Stage, push
from sophia_eval.engine.vllm.ledger import Layout, Ledger

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


class Tap(nn.Module):
    """One block's static buffers. It never branches on data, so it can be compiled, and captured in a CUDA graph."""

    seen: Tensor | None  # [token, width]
    offsets: Tensor | None  # [token, width]
    relative: Tensor  # [token, 1]
    norm: Tensor  # of the pass's first token. It shows whether all devices see the same stream

    def __init__(self, seen: Tensor | None, offsets: Tensor | None, relative: Tensor) -> None:
        super().__init__()
        for name, tensor in (("seen", seen), ("offsets", offsets), ("relative", relative)):
            self.register_buffer(name, tensor, persistent=False)
        self.register_buffer("norm", relative.new_zeros(1, dtype=torch.float32), persistent=False)

    def forward(self, output: Any) -> Any:
        """A block gives the stream, or two parts whose sum it is, or the stream and None."""
        hidden, rest = (output[0], output[1]) if isinstance(output, tuple) else (output, None)
        stream = (hidden.float() if rest is None else hidden.float() + rest.float()).reshape(-1, hidden.shape[-1])
        tokens = stream.shape[0]
        self.norm.copy_(stream[:1].norm(dim=-1))
        if self.seen is not None:
            self.seen[:tokens].copy_(stream)
        if self.offsets is None:
            return output
        steered = hidden + push(stream, self.offsets[:tokens], self.relative[:tokens]).view(hidden.shape)
        return (steered.to(hidden.dtype), *output[1:]) if isinstance(output, tuple) else steered.to(hidden.dtype)


def _tap(block: Any, inputs: Any, output: Any) -> Any:
    return block.sophia_tap(output)


class SteeredWorker(Worker):
    def load_model(self, **options: Any) -> None:
        """The hooks must be in place before the warm-up compiles the model and captures its graphs."""
        super().load_model(**options)
        self._ledger = Ledger()
        self._layout: Layout = ()
        self._add_taps(**self.vllm_config.additional_config["sophia"])
        self._watch_order()
        self._watch_logits()

    def sophia_call(self, calls: Sequence[tuple[Any, ...]]) -> Any:
        """Methods of the ledger, each with its arguments. Gives the last one's result."""
        with torch.inference_mode():
            return [getattr(self._ledger, name)(*arguments) for name, *arguments in calls][-1]

    def sophia_norms(self) -> list[float]:
        return [float(part.norm) for part in self.get_model().modules() if isinstance(part, Tap)]

    @torch.inference_mode()
    def execute_model(self, scheduled: Any) -> Any:
        self._layout = ()
        output = super().execute_model(scheduled)
        self._ledger.pool(self._layout, self._residuals)
        return output

    def _add_taps(self, patched: list[int], read: list[int]) -> None:
        config = self.model_config.hf_text_config
        model = self.get_model()
        text = model.get_language_model() if hasattr(model, "get_language_model") else model
        blocks = next(
            part for part in text.modules() if isinstance(part, nn.ModuleList) and len(part) == config.num_hidden_layers
        )
        tokens, zeros = self.scheduler_config.max_num_batched_tokens, partial(torch.zeros, device=self.device)
        self._stage = Stage(patched, self.device)
        self._relative, self._dirty = zeros(tokens, 1, dtype=torch.bool), 0
        # Tensors of their own, since a compiler treats writes to views of one tensor as writes to all of it.
        self._offsets = {layer: zeros(tokens, config.hidden_size, dtype=torch.float32) for layer in patched}
        self._seen = {layer: zeros(tokens, config.hidden_size, dtype=self.model_config.dtype) for layer in read}
        for layer in {*patched, *read}:
            blocks[layer].sophia_tap = Tap(self._seen.get(layer), self._offsets.get(layer), self._relative)
            blocks[layer].register_forward_hook(_tap)

    def _residuals(self, places: Sequence[int], tokens: int) -> Tensor:
        seen = list(self._seen.values())
        return torch.stack([seen[place][:tokens] for place in places], dim=1)

    def _watch_order(self) -> None:
        """The order of a pass's rows is known only inside the runner, just before the pass. This seam is private."""
        runner = self.model_runner

        def second_runner(*arguments: Any, **options: Any) -> Any:
            batch = prepare(*arguments, **options)
            self._begin(batch.req_ids, batch.num_computed_tokens_np, batch.num_scheduled_tokens)
            return batch

        def first_runner(scheduled: Any, counts: Any) -> Any:
            self._begin(runner.input_batch.req_ids, runner.input_batch.num_computed_tokens_cpu, counts)
            return prepare(scheduled, counts)

        if hasattr(runner, "prepare_inputs"):
            prepare, runner.prepare_inputs = runner.prepare_inputs, second_runner
        else:  # on a CPU without Triton
            prepare, runner._prepare_inputs = runner._prepare_inputs, first_runner

    def _watch_logits(self) -> None:
        model = self.get_model()
        compute = model.compute_logits

        def compute_and_choose(*arguments: Any, **options: Any) -> Tensor | None:
            logits = compute(*arguments, **options)
            if logits is not None:  # under tensor parallelism, some ranks may get none
                self._ledger.steer_sampler(self._layout, logits)
            return logits

        model.compute_logits = compute_and_choose

    def _begin(self, requests: Sequence[str], starts: Any, counts: Any) -> None:
        self._layout = list(zip(requests, starts.tolist(), counts.tolist(), strict=False))
        staged = self._stage(self._ledger.patches(self._layout))
        tokens = len(staged.choice) if staged else 0
        for layer, offsets in self._offsets.items():
            if staged:
                torch.index_select(staged.offsets[self._stage.places[layer]], 0, staged.choice, out=offsets[:tokens])
            if self._dirty > tokens:
                offsets[tokens : self._dirty] = 0
        if staged:
            self._relative[:tokens] = staged.relative
        self._dirty = tokens
