"""Linear layers on our CPU kernels, with sibling projections fused into one product."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sophia_eval.engine.native.cpu import kernels
from sophia_eval.engine.native.pages import free_memory

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))

Replacements = dict[nn.Linear, "PackedLinear"]


class Product:
    """Linear layers that read the same input. The first to be called does the work for all."""

    def __init__(self, layers: list[nn.Linear], pack: Callable[[Tensor], kernels.Kernel]) -> None:
        self._kernel = pack(layers[0].weight if len(layers) == 1 else torch.cat([layer.weight for layer in layers]))
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self.sizes = [layer.out_features for layer in layers]
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def __call__(self, rows: Tensor) -> Tensor:
        """For rows [token, input], the outputs of all the layers, side by side."""
        joined = self._kernel(rows)
        return joined if self._bias is None else joined.add_(self._bias)

    def part(self, index: int, hidden: Tensor) -> Tensor:
        if hidden is not self._input or index not in self._outputs:
            joined = self(hidden.reshape(-1, hidden.shape[-1])).view(*hidden.shape[:-1], -1)
            self._input, self._outputs = hidden, dict(enumerate(joined.split(self.sizes, -1)))
        output = self._outputs.pop(index)
        if not self._outputs:
            self._input = None
        return output


class PackedLinear(nn.Module):
    """Stands in for an `nn.Linear`. It has no `weight`, so a model that reads one directly fails and does not guess."""

    def __init__(self, product: Product, index: int) -> None:
        super().__init__()
        self.product, self._index = product, index

    def forward(self, hidden: Tensor) -> Tensor:
        return self.product.part(self._index, hidden)


def sibling_groups(network: nn.Module) -> list[list[nn.Linear]]:
    """The plain linear layers on the CPU, those that read one input together."""
    # A forward set on the instance belongs to someone else, such as accelerate's offloading.
    alone = {
        layer: None
        for layer in network.modules()
        if type(layer) is nn.Linear and "forward" not in vars(layer) and layer.weight.device.type == "cpu"
    }
    groups = []
    for parent in network.modules():
        for names in _SIBLINGS:
            group = [layer for name in names if (layer := getattr(parent, name, None)) in alone]
            if len({(layer.in_features, layer.bias is None) for layer in group}) == 1:
                groups.append(group)
                for layer in group:
                    del alone[layer]
    return [*groups, *([layer] for layer in alone)]


@torch.no_grad()
def pack(group: list[nn.Linear], kernel: Callable[[Tensor], kernels.Kernel]) -> Replacements:
    product = Product(group, kernel)
    return {layer: PackedLinear(product, index) for index, layer in enumerate(group)}


def packed_copies(network: nn.Module) -> Replacements:
    """Faster twins of the linear layers that a model still has, where there is memory for a second copy of them."""
    if not torch.backends.mkldnn.is_available():
        return {}
    dtypes = (torch.float32, torch.bfloat16) if torch.ops.mkldnn._is_mkldnn_bf16_supported() else (torch.float32,)
    groups = [group for group in sibling_groups(network) if group[0].weight.dtype in dtypes]
    if sum(layer.weight.nbytes for group in groups for layer in group) > free_memory(torch.device("cpu")) / 2:
        return {}
    return {layer: twin for group in groups for layer, twin in pack(group, kernels.repacked).items()}
