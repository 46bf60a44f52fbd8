"""The functions under torch's gradcheck for sparse tensors."""

import pytest
import torch
from sparse_operands import Operand, coo

import sparselayers as sl
from sparselayers import functional as SF

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

IDS = torch.tensor([[3, 1], [1, 0]])
# Each takes a sparse 4 x 3 matrix, and dense operands of these shapes.
CALLS = {
    "mm": (SF.mm, (3, 2)),
    "mm on the right": (lambda a, x: SF.mm(x, a), (2, 4)),
    "addmm": (lambda a, c, b: SF.addmm(c, a, b, beta=2, alpha=3), (2,), (3, 2)),
    "mv": (SF.mv, (3,)),
    "addmv": (lambda a, c, v: SF.addmv(c, a, v, alpha=0), (4,), (3,)),
    "bmm": (SF.bmm, (2, 3, 2)),
    "baddbmm": (lambda a, c, b: SF.baddbmm(c, [a, a], b), (4, 2), (2, 3, 2)),
    "addbmm": (lambda a, c, b: SF.addbmm(c, a, b), (4, 2), (2, 3, 2)),
    "smm": (SF.smm, (3, 2)),
    "batched smm": (lambda a, b: SF.smm(a, b)[1], (2, 3, 2)),
    "sspaddmm": (lambda a, b: SF.sspaddmm(a, a, b), (3, 3)),
    "sddmm": (SF.sddmm, (4, 2), (2, 3)),
    "addr": (SF.addr, (4,), (3,)),
    "linear": (lambda a, x, bias: SF.linear(x, a, bias), (2, 3), (4,)),
    "some outputs": (lambda a, x: SF.linear(x, a, outputs=[2, 0]), (2, 3)),
    "embedding": (lambda a: SF.embedding(IDS, a),),
    "embedding_bag": (lambda a: SF.embedding_bag(IDS, a),),
    "weighted bags": (
        lambda a, w: SF.embedding_bag(IDS, a, mode="sum", per_sample_weights=w),
        (2, 2),
    ),
    "conversions": (lambda a: sl.as_sparse(a).t().to_torch(),),
}


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("kind", ["coo", "uncoalesced", "csr"])
@pytest.mark.parametrize("name", CALLS)
def test_masked_gradcheck(name, kind):
    function, *shapes = CALLS[name]
    inputs = (Operand(kind, (4, 3), density=0.5).given, *(randn(*shape) for shape in shapes))
    assert torch.autograd.gradcheck(lambda *x: function(*x).to_dense(), inputs, masked=True)


def test_masked_gradcheck_of_a_batch():
    a = coo(torch.randn(2, 4, 3, dtype=torch.float64), torch.rand(2, 4, 3) < 0.5)
    assert torch.autograd.gradcheck(SF.bmm, (a.requires_grad_(), randn(2, 3, 2)), masked=True)
