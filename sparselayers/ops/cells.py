"""One time step of an LSTM and of a GRU, given the two products.

A cell carries a memory from step to step. An LSTM's is its cell state, and a GRU's is its output.
Every tensor has a row for each sequence.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

_through_sigmoid = torch.ops.aten.sigmoid_backward.grad_input
_through_tanh = torch.ops.aten.tanh_backward.grad_input


class Cell(ABC):
    note_count: int  # how many times wider than the memory a step's notes are
    # Whether the two products are only ever added, so that they share a bias and a gradient.
    is_additive: bool

    @abstractmethod
    def step(self, driven: Tensor, recurrent: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the new memory, from the input's product and the last output's."""

    @abstractmethod
    def advance(
        self, driven: Tensor, recurrent: Tensor, memory: Tensor, output: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """`step` without autograd, into `output` and over `recurrent`.

        It gives the new memory, and the notes that `retreat` takes side by side.
        """

    @abstractmethod
    def retreat(
        self,
        notes: Tensor,
        memory: Tensor,
        output_grad: Tensor,
        memory_grad: Tensor,
        driven_grad: Tensor,
        recurrent_grad: Tensor,
    ) -> Tensor:
        """Fill the products' gradients, and give that of `memory`, which the step began with."""


class LstmCell(Cell):
    note_count, is_additive = 5, True

    def step(self, driven: Tensor, recurrent: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        admit, retain, candidate, emit = (driven + recurrent).chunk(4, 1)
        memory = retain.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
        return emit.sigmoid() * memory.tanh(), memory

    def advance(
        self, driven: Tensor, recurrent: Tensor, memory: Tensor, output: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        admit, retain, spare, emit = recurrent.add_(driven).chunk(4, 1)
        candidate = spare.tanh()
        recurrent.sigmoid_()  # whole, which threads share as they shared the sum
        memory = (retain * memory).addcmul_(admit, candidate)
        torch.mul(emit, torch.tanh(memory, out=spare), out=output)
        return memory, [recurrent, candidate]

    def retreat(
        self,
        notes: Tensor,
        memory: Tensor,
        output_grad: Tensor,
        memory_grad: Tensor,
        driven_grad: Tensor,
        recurrent_grad: Tensor,
    ) -> Tensor:
        admit, retain, squashed, emit, candidate = notes.chunk(5, 1)
        of_admit, of_retain, of_candidate, of_emit = driven_grad.chunk(4, 1)
        scratch, total = output_grad * squashed, output_grad * emit
        _through_sigmoid(scratch, emit, grad_input=of_emit)
        _through_tanh(total, squashed, grad_input=total).add_(memory_grad)
        _through_sigmoid(torch.mul(total, candidate, out=scratch), admit, grad_input=of_admit)
        _through_sigmoid(torch.mul(total, memory, out=scratch), retain, grad_input=of_retain)
        _through_tanh(torch.mul(total, admit, out=scratch), candidate, grad_input=of_candidate)
        return total.mul_(retain)


class GruCell(Cell):
    note_count, is_additive = 4, False

    def step(self, driven: Tensor, recurrent: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        split = 2 * memory.shape[1]
        reset, retain = (driven[:, :split] + recurrent[:, :split]).sigmoid().chunk(2, 1)
        candidate = (driven[:, split:] + reset * recurrent[:, split:]).tanh()
        memory = candidate + retain * (memory - candidate)
        return memory, memory

    def advance(
        self, driven: Tensor, recurrent: Tensor, memory: Tensor, output: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        split = 2 * memory.shape[1]
        reset, retain, recalled = recurrent.chunk(3, 1)
        recurrent[:, :split].add_(driven[:, :split]).sigmoid_()
        candidate = torch.addcmul(driven[:, split:], reset, recalled).tanh_()
        return torch.lerp(candidate, memory, retain, out=output), [recurrent, candidate]

    def retreat(
        self,
        notes: Tensor,
        memory: Tensor,
        output_grad: Tensor,
        memory_grad: Tensor,
        driven_grad: Tensor,
        recurrent_grad: Tensor,
    ) -> Tensor:
        split = 2 * memory.shape[1]
        reset, retain, recalled, candidate = notes.chunk(4, 1)
        of_reset, of_retain, of_candidate = driven_grad.chunk(3, 1)
        total = output_grad + memory_grad
        retained = total * retain
        _through_sigmoid((memory - candidate).mul_(total), retain, grad_input=of_retain)
        _through_tanh(total.sub_(retained), candidate, grad_input=of_candidate)
        _through_sigmoid(torch.mul(of_candidate, recalled, out=total), reset, grad_input=of_reset)
        recurrent_grad[:, :split] = driven_grad[:, :split]
        torch.mul(of_candidate, reset, out=recurrent_grad[:, split:])
        return retained


CELLS: dict[str, Cell] = {"LSTM": LstmCell(), "GRU": GruCell()}
