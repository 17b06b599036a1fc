"""The worker that vLLM starts on each device: its own, with hooks on the blocks and a ledger of our rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.platforms import current_platform

from sophia_eval.engine.patching import Tap, Taps
from sophia_eval.engine.vllm.ledger import Layout, Ledger

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


def _tap(block: Any, inputs: Any, output: Any) -> Any:
    block.sophia_norm.copy_(Tap.stream(output)[:1].norm(dim=-1))  # it shows whether all devices see the same stream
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
        return [float(block.get_buffer("sophia_norm")) for block in self._tapped]

    @torch.inference_mode()
    def execute_model(self, scheduled: Any) -> Any:
        self._layout = ()
        output = super().execute_model(scheduled)
        self._ledger.pool(self._layout, self._taps.residuals)
        return output

    def _add_taps(self, patched: list[int], read: list[int]) -> None:
        config = self.model_config.hf_text_config
        model = self.get_model()
        text = model.get_language_model() if hasattr(model, "get_language_model") else model
        blocks = next(
            part for part in text.modules() if isinstance(part, nn.ModuleList) and len(part) == config.num_hidden_layers
        )
        tokens, dtype = self.scheduler_config.max_num_batched_tokens, self.model_config.dtype
        self._taps = Taps(patched, read, tokens, config.hidden_size, dtype, self.device)
        self._tapped = [blocks[layer] for layer in self._taps.by_layer]
        for block, tap in zip(self._tapped, self._taps.by_layer.values(), strict=True):
            block.sophia_tap = tap
            block.register_buffer(
                "sophia_norm", torch.zeros(1, dtype=torch.float32, device=self.device), persistent=False
            )
            block.register_forward_hook(_tap)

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
        self._taps.stage(self._ledger.patches(self._layout))
