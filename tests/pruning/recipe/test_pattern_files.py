"""Patterns from files in a recipe, and patterns and sparse tensors as masks."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from oracle import mask_of, pattern_of
from torch import nn

import sparselayers as sl
from sparselayers import cli

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
LINEAR = "type: SparseLinear, in_features: 4, out_features: 3"
MASK = torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [1, 0, 0, 0]], dtype=torch.bool)
HEADER = "%%MatrixMarket matrix coordinate pattern general\n"


def recipe_in(folder, pattern, layer=LINEAR):
    (folder / "recipe.yaml").write_text(f"model:\n  - {{{layer}, pattern: {pattern}}}\n")
    return folder / "recipe.yaml"


def test_every_format_relative_to_the_recipe(tmp_path, capsys):
    matrix = scipy.sparse.coo_array(([0.0, 2.0, 3.0], ([2, 0, 0], [0, 3, 1])), (3, 4))
    scipy.io.mmwrite(tmp_path / "a.mtx", matrix)
    scipy.io.mmwrite(tmp_path / "dense.mtx", MASK.numpy() * 1.0)
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix.tocsc())
    (tmp_path / "a.csv").write_text("2,0\n0,3\n0, 1\n2,0\n\n")
    (tmp_path / "named.CSV").write_text('\ufeff"row","column",w\n2,0,.5\n0,3,1\n0,1,2\n', "utf-8")
    (tmp_path / "b.csv").write_bytes(b"to;from;w\r\n2;0;0,5\r\n0;3;1\r\n0;1;2\r\n")
    (tmp_path / "c.csv").write_text("2\t0\n0\t3\n0\t1\n")
    (tmp_path / "pandas.csv").write_text(",0,1\n0,2,0\n1,0,3\n2,0,1\n")
    np.savetxt(tmp_path / "numpy.csv", [[2, 0], [0, 3], [0, 1]], delimiter=",")
    tables = ("a.csv", "named.CSV", "b.csv", "c.csv", "pandas.csv", "numpy.csv")
    for name in ("a.mtx", "dense.mtx", "a.npz", *tables):
        assert torch.equal(mask_of(sl.build(recipe_in(tmp_path, name))[0].pattern), MASK), name
    assert cli.main(["check", str(tmp_path / "recipe.yaml")]) == 0


def test_other_kinds_of_layer(tmp_path):
    (tmp_path / "a.csv").write_text("2,0\n0,3\n0,1\n")
    conv = "type: SparseConv1d, in_channels: 2, out_channels: 3, kernel_size: 2"
    assert torch.equal(mask_of(sl.build(recipe_in(tmp_path, "a.csv", conv))[0].pattern), MASK)
    gru = "type: SparseGRU, input_size: 4, hidden_size: 1"
    layer = sl.build(recipe_in(tmp_path, "{weight_ih_l0: a.csv}", gru))[0]
    assert torch.equal(mask_of(layer.pattern["weight_ih_l0"]), MASK)
    with pytest.raises(sl.RecipeError, match="some of weight_ih_l0, weight_hh_l0"):
        sl.build(recipe_in(tmp_path, "a.csv", gru))


class Pickled:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def test_faults_are_named(tmp_path):
    csr = {"format": "csr", "shape": (3, 4), "indptr": [0, 1, 1, 1], "indices": [0], "data": [1]}
    np.savez(tmp_path / "wild.npz", **csr | {"indices": [9]})
    np.savez(tmp_path / "pickle.npz", **csr | {"data": np.array([Pickled()])})
    for name, text, message in [
        ("a.mtx", HEADER + "4 3 1\n1 1\n", r"shape \(3, 4\), got \(4, 3\)"),
        ("b.mtx", HEADER + "3 4 1\n1 5\n", "(?i)index"),
        ("a.csv", "0,1\n3,0\n", "row indices of at least 0 and below 3, got 3"),
        ("b.csv", "0,1.5\n", "1.5"),
        ("c.csv", "row,column\n", "got none"),
        ("d.csv", "0,1,0,1\n0,0,0,0\n1,0,0,0\n", "a 3 x 4 matrix"),
        ("e.csv", "0,0,1,2,2\n1,3,2,0,1\n", "a 2 x 5 matrix"),
        ("a.npz", "text", "cannot use .*a.npz"),
        ("wild.npz", None, "below 4, got 9"),
        ("pickle.npz", None, "allow_pickle=False"),
        ("missing.csv", None, "no such file"),
        ("a.pt", "", "ends in .mtx"),
        ("7", None, "name of a file"),
    ]:
        if text is not None:
            (tmp_path / name).write_text(text)
        with pytest.raises(sl.RecipeError, match=message) as caught:
            sl.build(recipe_in(tmp_path, name))
        assert "recipe.yaml:2: SparseLinear.pattern" in str(caught.value)


def test_masks_may_be_patterns_and_sparse_matrices():
    mask = torch.rand(4, 2, 2, 2) < 0.5
    matrix, pattern = mask.flatten(1), pattern_of(mask.flatten(1))
    zeros = sl.SparseMatrix(pattern, torch.zeros(pattern.nnz))  # what is stored stays
    cases = [pattern, zeros, zeros.to_scipy()]
    layers = [(nn.Conv2d(2, 4, 2), given) for given in [*cases, mask.to_sparse()]]
    cases += [zeros.to_torch(), matrix.to_sparse_bsr((2, 2))]
    for layer, given in layers + [(nn.Linear(8, 4), given) for given in cases]:
        expected, model = layer.weight.flatten(1) * matrix, nn.Sequential(layer)
        sl.sparsify(model, masks={"0": given})
        assert model[0].pattern == pattern
        assert model[0].pattern is not pattern
        assert torch.equal(model[0].to_dense().flatten(1), expected)
    with pytest.raises(ValueError, match=r"shape \(8, 4\), got \(4, 8\)"):
        sl.sparsify(nn.Sequential(nn.Linear(4, 8)), masks={"0": pattern})
