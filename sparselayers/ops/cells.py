"""One time step of an LSTM, a GRU or an RNN, given the input's product and the last output's.

A cell carries a memory from step to step. An LSTM's is its cell state, and a GRU's is its output.
Every tensor has a row for each sequence.

`step` gives the output and the new memory. `forward` does so without autograd: it writes the output
to `out`, spoils the second product, and gives the memory and the activations, which side by side
are `saved_count` memories wide. From those and the gradients of `step`'s results, `backward` writes
the products' gradients and gives the memory's. If a cell `is_additive`, its two products are only
ever added, so they share a bias and a gradient.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]
_sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
_tanh_backward = torch.ops.aten.tanh_backward.grad_input


class LstmCell:
    saved_count, is_additive = 5, True

    def step(self, products: Pair, memory: Tensor) -> Pair:
        in_gate, forget, candidate, out_gate = torch.add(*products).chunk(4, 1)
        memory = forget.sigmoid() * memory + in_gate.sigmoid() * candidate.tanh()
        return out_gate.sigmoid() * memory.tanh(), memory

    def forward(self, products: Pair, memory: Tensor, out: Tensor) -> tuple[Tensor, Pair]:
        gates = products[1].add_(products[0])
        in_gate, forget, spare, out_gate = gates.chunk(4, 1)
        candidate = spare.tanh()
        gates.sigmoid_()  # whole, which threads share as they shared the sum
        memory = (forget * memory).addcmul_(in_gate, candidate)
        torch.mul(out_gate, torch.tanh(memory, out=spare), out=out)
        return memory, (gates, candidate)

    def backward(self, saved: Tensor, memory: Tensor, grads: Pair, out: Pair) -> Tensor:
        in_gate, forget, tanh_memory, out_gate, candidate = saved.chunk(5, 1)
        of_in_gate, of_forget, of_candidate, of_out_gate = out[0].chunk(4, 1)
        scratch, total = grads[0] * tanh_memory, grads[0] * out_gate
        _sigmoid_backward(scratch, out_gate, grad_input=of_out_gate)
        _tanh_backward(total, tanh_memory, grad_input=total).add_(grads[1])
        _sigmoid_backward(torch.mul(total, candidate, out=scratch), in_gate, grad_input=of_in_gate)
        _sigmoid_backward(torch.mul(total, memory, out=scratch), forget, grad_input=of_forget)
        _tanh_backward(torch.mul(total, in_gate, out=scratch), candidate, grad_input=of_candidate)
        return total.mul_(forget)


class GruCell:
    saved_count, is_additive = 4, False

    def step(self, products: Pair, memory: Tensor) -> Pair:
        (driven, recurrent), split = products, 2 * memory.shape[1]
        reset, update = (driven[:, :split] + recurrent[:, :split]).sigmoid().chunk(2, 1)
        candidate = (driven[:, split:] + reset * recurrent[:, split:]).tanh()
        memory = candidate + update * (memory - candidate)
        return memory, memory

    def forward(self, products: Pair, memory: Tensor, out: Tensor) -> tuple[Tensor, Pair]:
        (driven, recurrent), split = products, 2 * memory.shape[1]
        reset, update, hidden_term = recurrent.chunk(3, 1)
        recurrent[:, :split].add_(driven[:, :split]).sigmoid_()
        candidate = torch.addcmul(driven[:, split:], reset, hidden_term).tanh_()
        return torch.lerp(candidate, memory, update, out=out), (recurrent, candidate)

    def backward(self, saved: Tensor, memory: Tensor, grads: Pair, out: Pair) -> Tensor:
        (of_driven, of_recurrent), split = out, 2 * memory.shape[1]
        reset, update, hidden_term, candidate = saved.chunk(4, 1)
        of_reset, of_update, of_candidate = of_driven.chunk(3, 1)
        total = torch.add(*grads)
        of_memory = total * update
        _sigmoid_backward((memory - candidate).mul_(total), update, grad_input=of_update)
        _tanh_backward(total.sub_(of_memory), candidate, grad_input=of_candidate)
        torch.mul(of_candidate, hidden_term, out=total)
        _sigmoid_backward(total, reset, grad_input=of_reset)
        of_recurrent[:, :split] = of_driven[:, :split]
        torch.mul(of_candidate, reset, out=of_recurrent[:, split:])
        return of_memory


class RnnCell:
    """It has no use for the memory, and passes it on."""

    saved_count, is_additive = 1, True

    def __init__(self, activate_: Any, derivative: Any) -> None:
        self.activate_, self.derivative = activate_, derivative

    def step(self, products: Pair, memory: Tensor) -> Pair:
        return self.activate_(torch.add(*products)), memory

    def forward(self, products: Pair, memory: Tensor, out: Tensor) -> tuple[Tensor, list[Tensor]]:
        return memory, [self.activate_(torch.add(*products, out=out))]

    def backward(self, saved: Tensor, memory: Tensor, grads: Pair, out: Pair) -> Tensor:
        self.derivative(grads[0], saved, grad_input=out[0])
        return grads[1].clone()  # an op's result may not be one of its operands


_relu_backward = functools.partial(torch.ops.aten.threshold_backward.grad_input, threshold=0)
CELLS: dict[str, LstmCell | GruCell | RnnCell] = {"LSTM": LstmCell(), "GRU": GruCell()}
CELLS["RNN_TANH"] = RnnCell(torch.tanh_, _tanh_backward)
CELLS["RNN_RELU"] = RnnCell(torch.relu_, _relu_backward)
