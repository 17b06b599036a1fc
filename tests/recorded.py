"""A stand-in for CUDA graphs on a CPU. A replay repeats each operation on the same memory, and nothing else."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from sophia_eval.engine.native.gpu import graphed, kernels

_READ_BACK = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default, torch.ops.aten.nonzero.default)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self._launch = [], kernels.launch

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation is torch.ops.sophia.paged_attention.default:
            with self:
                return graphed._running[-1].attend_at_next_layer(*arguments)
        if operation in _READ_BACK:
            raise RuntimeError("operation not permitted when stream is capturing")
        made = operation(*arguments, **options or {})

        def again():
            for old, new in zip(tree_leaves(made), tree_leaves(operation(*arguments, **options or {})), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(again)
        return made

    def launch(self, *arguments, **constants):
        self.steps.append(lambda: self._launch(*arguments, **constants))
        with _disable_current_modes():
            self.steps[-1]()


class Capture:
    def __init__(self, device):
        pass

    def __call__(self, work):
        with pytest.MonkeyPatch.context() as patch, _Recorder() as recorder:
            patch.setattr(kernels, "launch", recorder.launch)
            output = work()

        def replay():
            for step in recorder.steps:
                step()
            return output

        return replay
