import copy
import json
import os
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import sparselayers as sl
from sparselayers.checkpoint.files import read
from sparselayers.checkpoint.restore import restore

IDS = torch.tensor([[0, 3, 9], [4, 4, 1]])


class Zoo(nn.Module):
    """Every kind of layer, a tied pair, a module under two names, and buffers."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 6, padding_idx=0)
        self.bag = nn.EmbeddingBag(10, 6, mode="sum")
        self.linear = nn.Linear(6, 6)
        self.again = self.linear
        self.norm = nn.BatchNorm1d(6)
        self.bmm = sl.SparseBmm(2, 6, 6, sparsity=0.5)
        self.table = nn.Embedding(10, 6)
        self.head = nn.Linear(6, 10, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.embedding(ids).sum(1) + self.bag(ids) + self.table(ids[:, 0])
        return self.head(self.bmm(self.norm(self.again(self.linear(x).tanh()))))


def pruned_zoo():
    model = Zoo()
    model.embedding = sl.SparseEmbedding.from_dense(model.embedding, 0.5)
    model.bag = sl.SparseEmbeddingBag.from_dense(model.bag, 0.6)
    model.linear = model.again = sl.SparseLinear.from_dense(model.linear, 0.7)
    model.bmm = sl.SparseBmm(2, 6, 6, sparsity=0.7)
    model(IDS)  # moves the running statistics
    return model.eval()


def on_meta(build):
    with torch.device("meta"):
        return build()


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "receiver", [Zoo, pruned_zoo, lambda: on_meta(Zoo)], ids=["dense", "sparse", "meta"]
)
def test_every_kind_of_layer_comes_back(path, receiver):
    saved = pruned_zoo()
    sl.save(saved, path)
    model = sl.load(receiver().eval(), path)
    assert_same_state(model, saved)
    assert list(map(type, model.modules())) == list(map(type, saved.modules()))
    assert torch.equal(model(IDS), saved(IDS))
    assert model.head.weight is model.table.weight
    assert model.again is model.linear
    assert not any(module.training for module in model.modules())


def test_tied_and_shared_tensors_are_stored_once(path):
    sl.save(pruned_zoo(), path)
    assert not {"head.weight", "again.values", "again.col_indices"} & load_file(path).keys()


def test_an_untied_model_gets_copies_of_a_tied_weight(path):
    saved = pruned_zoo()
    sl.save(saved, path)
    model = Zoo()
    model.head, model.again = nn.Linear(6, 10, bias=False), nn.Linear(6, 6)
    sl.load(model, path)
    assert_same_state(model, saved)
    assert model.head.weight is not model.table.weight
    assert model.again.col_indices is not model.linear.col_indices


def test_an_optimizer_made_before_loading_trains_the_loaded_weights(path):
    sl.save(nn.Sequential(sl.SparseLinear(8, 8, sparsity=0.5)), path)
    model = nn.Sequential(nn.Linear(8, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    sl.load(model, path)
    before = model[0].values.clone()
    model(torch.randn(4, 8)).square().sum().backward()
    optimizer.step()
    assert (model[0].values != before).all()


def test_the_model_does_not_depend_on_the_file_afterwards(path):
    saved = pruned_zoo()
    sl.save(saved, path)
    model = sl.load(on_meta(Zoo), path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same_state(model, saved)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_model_keeps_its_dtype_unless_it_is_on_meta(path, dtype):
    saved = sl.SparseLinear(8, 4, sparsity=0.5, dtype=dtype)
    sl.save(saved, path)
    assert_same_state(sl.load(nn.Linear(8, 4, device="meta"), path), saved)
    assert_same_state(sl.load(nn.Linear(8, 4), path), saved.float())


@pytest.mark.parametrize(("columns", "dtype"), [(2**16, torch.uint16), (2**16 + 1, torch.int32)])
def test_columns_take_16_bits_where_they_fit(path, columns, dtype):
    pattern = sl.SparsityPattern([0, 3], [0, 2**15, columns - 1], (1, columns))
    sl.save(sl.SparseLinear(columns, 1, pattern=pattern), path)
    assert load_file(path)["col_indices"].dtype == dtype
    assert sl.load(nn.Linear(columns, 1), path).pattern == pattern


def test_a_file_at_90_percent_is_at_most_16_percent_of_the_dense_one(path):
    dense = nn.Sequential(nn.Linear(784, 300), nn.Linear(300, 100), nn.Linear(100, 10))
    save_file(dense.state_dict(), path)
    dense_size = path.stat().st_size
    sl.save(nn.Sequential(*(sl.SparseLinear.from_dense(layer, 0.9) for layer in dense)), path)
    assert path.stat().st_size <= 0.16 * dense_size


def test_a_huge_layer_is_never_dense(path):
    saved = sl.SparseLinear(10**6, 10**6, sparsity=1 - 1e-9)
    sl.save(saved, path)
    assert_same_state(sl.load(nn.Linear(10**6, 10**6, device="meta"), path), saved)


def test_layers_without_weights_and_special_values(path):
    saved = nn.Sequential(sl.SparseLinear(3, 2, sparsity=1), sl.SparseLinear(2, 2, sparsity=0))
    saved[1].values.data = torch.tensor([0.0, -0.0, torch.nan, torch.inf])
    sl.save(saved, path)
    model = sl.load(nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2)), path)
    assert model[0].nnz == 0
    assert torch.equal(model[1].values.view(torch.int32), saved[1].values.view(torch.int32))


def test_views_and_odd_buffers(path):
    def build():
        module, block = nn.Module(), torch.randn(4, 4)
        buffers = [block, block[1:], block.t(), block[:1, 0], block > 0, block[0, 0], block[:0]]
        for number, buffer in enumerate([*buffers, torch.randn(2, dtype=torch.complex64).conj()]):
            module.register_buffer(f"b{number}", buffer)
        return module

    saved = build()
    sl.save(saved, path)
    assert_same_state(sl.load(build(), path), saved)


def test_lazy_modules(path):
    saved = nn.Sequential(nn.Linear(5, 3), sl.SparseLinear(3, 2, sparsity=0.5))
    sl.save(saved, path)
    assert_same_state(sl.load(nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 2)), path), saved)


@pytest.mark.parametrize(
    "wrap",
    [nn.DataParallel, lambda model: torch.compile(model, backend="eager"), checkpoint_wrapper],
)
def test_wrappers_leave_no_mark(path, wrap):
    saved = nn.Sequential(sl.SparseLinear(8, 4, sparsity=0.5))
    sl.save(wrap(saved), path)
    plain, wrapped = (nn.Sequential(nn.Linear(8, 4)) for _ in range(2))
    sl.load(plain, path)
    sl.load(wrap(wrapped), path)
    assert_same_state(plain, saved)
    assert_same_state(wrapped, saved)


def test_compiled_blocks_leave_no_mark(path):
    def compile_blocks(model):
        for name in ("linear", "norm", "bag"):
            setattr(model, name, torch.compile(getattr(model, name), backend="eager"))
        return model

    saved = pruned_zoo()
    expected = copy.deepcopy(saved)
    sl.save(compile_blocks(saved), path)
    assert_same_state(sl.load(Zoo(), path), expected)
    assert_same_state(sl.load(compile_blocks(Zoo()), path), saved)


def test_a_path_that_names_a_folder_and_swapped_arguments(tmp_path):
    with pytest.raises(IsADirectoryError, match="got the folder"):
        sl.save(Zoo(), f"{tmp_path}/new/")
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match="and then a path"):
        sl.load("model.safetensors", Zoo())


@pytest.mark.parametrize("make", [nn.Linear, sl.SparseLinear])
def test_loading_holds_the_indices_once(path, make):
    sl.save(sl.SparseLinear(8, 8), path)
    checkpoint, model = read(path), make(8, 8, device="meta")
    restore(model, checkpoint)
    assert model.col_indices is checkpoint.state["col_indices"]


def test_a_transformer_encoder_runs_after_loading(path):
    def build():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    saved = build().eval()
    sl.sparsify(saved, 0.5)
    sl.save(saved, path)
    model = sl.load(build().eval(), path)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        actual, expected = (net(x, src_key_padding_mask=padding) for net in (model, saved))
    assert torch.equal(actual, expected)


def test_saving_and_loading_use_no_random_numbers_and_leave_the_source_alone(path):
    saved, model = pruned_zoo(), Zoo()
    reference, state = copy.deepcopy(saved), torch.get_rng_state()
    sl.save(saved, path)
    sl.load(model, path)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_state(saved, reference)


def test_a_plain_loader_cannot_skip_the_sparse_layers_silently(path):
    sl.save(sl.SparseLinear(8, 4), path)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        nn.Linear(8, 4).load_state_dict(load_file(path), strict=False)


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions and links")
def test_permissions_and_links_are_as_with_an_ordinary_write(tmp_path, path):
    ordinary, link = tmp_path / "ordinary", tmp_path / "link"
    ordinary.touch()
    sl.save(nn.Linear(2, 2), path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    sl.save(sl.SparseLinear(2, 2, sparsity=0.5), link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert sl.load(nn.Linear(2, 2), path).nnz == 2


# Written by release 0.1.0. Every later release must read it: never write it again.
FORMAT_1 = Path(__file__).with_name("format_1.safetensors")


def test_format_1_stays_readable():
    model = nn.ModuleDict(
        {
            "linear": nn.Linear(3, 2),
            "embedding": nn.Embedding(2, 70_000),
            "bag": nn.EmbeddingBag(2, 2),
            "bmm": sl.SparseBmm(2, 1, 2, sparsity=0.5),
            "table": nn.Embedding(1, 2),
            "head": nn.Linear(2, 1, bias=False),
        }
    )
    model.head.weight = model.table.weight
    sl.load(model, FORMAT_1)
    assert model.linear(torch.tensor([1.0, 10.0, 100.0])).tolist() == [201.5, 29.5]
    assert model.embedding.pattern == sl.SparsityPattern([0, 0, 1], [69_999], (2, 70_000))
    assert model.embedding.values.tolist() == [4]
    assert model.bag.to_dense().tolist() == [[0, 5], [6, 0]]
    assert model.bmm.to_dense().tolist() == [[[7, 8]], [[0, 9]]]
    assert model.head.weight.tolist() == [[10, 11]]


@pytest.mark.parametrize("fresh", [False, True])
def test_the_checksum_is_the_documented_one(path, fresh):
    sl.save(pruned_zoo(), path, format=1)
    raw = (path if fresh else FORMAT_1).read_bytes()
    data_start = 8 + int.from_bytes(raw[:8], "little")
    header, data = json.loads(raw[8:data_start]), raw[data_start:]
    assert header.pop("__metadata__")["sparselayers_format_version"] == "1"
    stored = data[slice(*header.pop("__sparselayers_crc32__")["data_offsets"])]
    dtypes = {"F32": "float32", "BF16": "bfloat16", "I64": "int64", "I32": "int32"}
    dtypes |= {"U16": "uint16", "U8": "uint8"}
    message = b"".join(
        f"{key}\0{dtypes[entry['dtype']]}\0{','.join(map(str, entry['shape']))}\0".encode()
        + data[slice(*entry["data_offsets"])]
        for key, entry in sorted(header.items())
    )
    assert zlib.crc32(message) == int.from_bytes(stored, "little")


def with_buffer(buffer):
    model = nn.Sequential(nn.Linear(4, 4), nn.Module())
    model[1].register_buffer("odd", buffer)
    return model


def test_an_expanded_buffer_that_is_right_already_loads(tmp_path):
    saved, fresh = (with_buffer(torch.arange(3.0).expand(2, 3)) for _ in range(2))
    sl.sparsify(saved, 0.5)
    sl.save(saved, tmp_path / "model")
    assert torch.equal(sl.load(fresh, tmp_path / "model")[0].to_dense(), saved[0].to_dense())


def refusing(model):
    def refuse(*_):
        raise ValueError("no")

    model[1].register_load_state_dict_post_hook(refuse)
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: with_buffer(torch.arange(3.0).expand(2, 3)),
        lambda: with_buffer(torch.eye(2, 3).to_sparse()),
        lambda: refusing(with_buffer(torch.ones(2, 3, requires_grad=True) * 2)),
    ],
    ids=["expanded", "sparse", "computed"],
)
def test_a_buffer_that_cannot_be_loaded_leaves_the_model_as_it_was(build, tmp_path):
    saved, model = with_buffer(torch.randn(2, 3)), build()
    sl.sparsify(saved, 0.5)
    sl.save(saved, tmp_path / "model")
    before = {key: each.to_dense().tolist() for key, each in model.state_dict().items()}
    with pytest.raises(sl.CheckpointError):
        sl.load(model, tmp_path / "model")
    assert {key: each.to_dense().tolist() for key, each in model.state_dict().items()} == before
