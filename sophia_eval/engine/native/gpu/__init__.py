"""What only a GPU uses: paged attention in Triton, CUDA graphs and compiled blocks. Only this file needs no Triton."""

from collections.abc import Mapping

from sophia_eval.engine.model import Model

# To be tried in this order.
WAYS = (
    {"captures": True, "compiles": True},
    {"captures": True, "compiles": False},
    {"captures": False, "compiles": False},
)


def serves(model: Model) -> bool:
    """Whether all of a model is on one CUDA device."""
    return model.device.type == "cuda" and all(each.device == model.device for each in model.network.parameters())


def called(ways: Mapping[str, bool]) -> str:
    return "compiled blocks" if ways["compiles"] else "CUDA graphs" if ways["captures"] else "our Triton kernels"
