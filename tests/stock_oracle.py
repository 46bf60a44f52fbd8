"""A sparse module beside torch's own, in float64 and with its weights masked."""

import copy

import pytest
import torch
from oracle import exact, pattern_of
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from sparselayers.nn.conversion.change import change
from sparselayers.nn.slot import Slot

never_dense = pytest.mark.filterwarnings("error:reading the .* builds the dense matrix")


class Twins:
    """Masks the weights whose names `is_sparse` likes, and makes them sparse in a copy."""

    def __init__(self, stock, is_sparse=lambda name: True, device="cpu", dtype=torch.float64):
        self.stock, self.masks = stock.double(), {}
        for name, parameter in stock.named_parameters():
            parameter.data = (torch.randn_like(parameter) / 2).to(dtype).double()
            if parameter.dim() == 2 and is_sparse(name):
                self.masks[name] = torch.rand(parameter.shape) < 0.4
                parameter.data *= self.masks[name]
        self.sparse, self.device, self.dtype = copy.deepcopy(stock).to(device, dtype), device, dtype
        self.parameters = dict(self.sparse.named_parameters())
        for name, mask in self.masks.items():
            path, _, key = name.rpartition(".")
            change(Slot(self.sparse.get_submodule(path), key), pattern_of(mask, device))

    def check(self, call, *inputs, sparse=None, order=1, **tolerances):
        """Compare `call(module, *inputs)`, and its gradients for every input and parameter."""
        inputs = tree_map_only(torch.Tensor, lambda each: each.to(self.dtype).double(), inputs)
        sparse = self.sparse if sparse is None else sparse
        own = self._run(call, sparse, inputs, self.parameters, order)
        stock = self._run(call, self.stock, inputs, dict(self.stock.named_parameters()), order)
        assert {each.dtype for each in own.values()} == {self.dtype}
        expected = {
            k: each[self.masks[k]] if k in self.masks else each for k, each in stock.items()
        }
        assert_close({key: exact(each) for key, each in own.items()}, expected, **tolerances)

    def _run(self, call, module, inputs, parameters, order):
        like = next(iter(parameters.values()))
        inputs = tree_map_only(
            torch.Tensor, lambda each: each.to(like, copy=True).requires_grad_(), inputs
        )
        leaves = {f"input {n}": each for n, each in enumerate(tree_leaves(inputs))} | parameters
        results = [each for each in tree_leaves(call(module, *inputs)) if each is not None]
        results = [each for each in results if each.is_floating_point()]
        found = {f"result {n}": each.detach() for n, each in enumerate(results)}
        generator = torch.Generator().manual_seed(0)
        for left in reversed(range(order)):
            upstream = [torch.randn(each.shape, generator=generator).bfloat16() for each in results]
            total = sum((a * b.to(a)).sum() for a, b in zip(results, upstream, strict=True))
            options = {"create_graph": left > 0, "materialize_grads": order > 1}
            gradients = torch.autograd.grad(total, list(leaves.values()), **options)
            results = gradients[: len(leaves) - len(parameters)]
            found |= {key: each.detach() for key, each in zip(leaves, gradients, strict=True)}
        return found

    def check_error(self, call, says="expected"):
        """Both raise the same kind of error, and the sparse module says what it expected."""
        with pytest.raises(Exception) as stock:  # noqa: PT011
            call(self.stock)
        with pytest.raises(stock.type, match=says):
            call(self.sparse)
