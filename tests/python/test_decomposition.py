"""Sparse tensors and their CP models, beside TensorLy."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorly
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorly.decomposition import parafac

from tare import TareError, _native
from tare.sparse import CP, Tensor, complete, cp, set_threads


def random_entries(rng, shape, count):
    indices = np.stack([rng.integers(size, size=count) for size in shape], 1)
    values, dense = rng.normal(size=count), np.zeros(shape)
    np.add.at(dense, tuple(indices.T), values)
    return indices, values, dense


def planted(shape, rank, share, seed=0):
    """The whole tensor, and the indices of a share of its entries."""
    rng = np.random.default_rng(seed)
    dense = tensorly.cp_to_tensor((np.ones(rank), [rng.normal(size=(n, rank)) for n in shape]))
    return dense, np.argwhere(rng.random(shape) < share)


def error_of(model, dense):
    return np.linalg.norm(model.to_tensorly().to_tensor() - dense) / np.linalg.norm(dense)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([1, 2, 5, 11]), min_size=3, max_size=5),
    st.sampled_from([0, 1, 40, 4000]),
    st.sampled_from([1, 8, 19]),
)
def test_mttkrp_is_tensorlys(shape, count, rank):
    rng = np.random.default_rng(count)
    indices, values, dense = random_entries(rng, shape, count)
    tensor, factors = Tensor(indices, values, shape), [rng.normal(size=(n, rank)) for n in shape]
    for mode in range(len(shape)):
        expected = tensorly.unfold(dense, mode) @ tensorly.tenalg.khatri_rao(
            factors, skip_matrix=mode
        )
        np.testing.assert_allclose(tensor.mttkrp(factors, mode), expected, atol=1e-10, strict=True)


def test_the_layout_follows_the_fibres_and_holds_no_more_than_it_needs():
    indices, _, _ = random_entries(np.random.default_rng(0), (4, 5, 3000), 9000)
    tensor = Tensor(np.unique(indices, axis=0), np.ones(len(np.unique(indices, axis=0))))._native
    assert [tensor.has_fibres(mode) for mode in range(3)] == [True, True, False]
    assert tensor.bytes(0) < 2.2 * tensor.entries


@pytest.mark.parametrize("shape", [(9, 8, 7), (6, 5, 4, 3, 5)])
def test_cp_takes_tensorlys_steps_from_the_same_start(shape):
    rng = np.random.default_rng(0)
    indices, values, dense = random_entries(rng, shape, 300)
    start = [rng.random((size, 3)) for size in shape]
    model = cp(indices, values, shape, init=start, max_iterations=10, tolerance=0)
    theirs = parafac(dense, 3, 10, init=(np.ones(3), start), tol=0)
    np.testing.assert_allclose(model.to_tensorly().to_tensor(), theirs.to_tensor(), atol=1e-8)
    assert model.fit == pytest.approx(1 - error_of(model, dense))
    assert (np.diff(model.weights) <= 0).all()
    np.testing.assert_allclose(
        model.predict(indices), theirs.to_tensor()[tuple(indices.T)], atol=1e-8
    )


def test_models_go_to_pyttb_and_back():
    pytest.importorskip("pyttb")
    indices, values, _ = random_entries(np.random.default_rng(0), (5, 4, 3), 30)
    model = cp(indices, values, rank=2)
    np.testing.assert_allclose(model.to_pyttb().full().data, model.to_tensorly().to_tensor())
    assert cp(indices, values, init=model.to_pyttb()).fit >= model.fit


def test_empty_slices_no_entries_and_a_rank_above_the_sizes_work():
    indices, values, dense = random_entries(np.random.default_rng(0), (2, 3, 2), 9)
    for fit in (cp, complete):
        model = fit(indices, values * 1e9, (2, 5, 2), rank=12)
        assert not model.factors[1][3:].any()
        assert model.fit > 0.95
        assert not fit(indices[:0], values[:0], (2, 3, 2), rank=2).weights.any()
    assert error_of(cp(indices, values, dense.shape, rank=12), dense) < 1e-6


@pytest.mark.parametrize(("shape", "share"), [((40, 30, 50), 0.08), ((15, 14, 13, 12), 0.15)])
def test_completion_recovers_a_planted_tensor(shape, share):
    dense, known = planted(shape, 4, share)
    known = np.concatenate([known, known[:50]])
    assert error_of(complete(known, dense[tuple(known.T)], shape, rank=4), dense) < 1e-2


def test_updates_follow_slices_as_they_arrive():
    dense, indices = planted((12, 10, 40), 3, 1)
    arrived = [indices[indices[:, 2] // 8 == step] for step in range(5)]
    model = cp(arrived[0], dense[tuple(arrived[0].T)], rank=3, tolerance=1e-9)
    for entries in arrived[1:]:
        model = model.update(entries, dense[tuple(entries.T)])
    assert model.shape == dense.shape
    assert error_of(model, dense) < 1e-4


@pytest.mark.parametrize("fit", [cp, complete])
def test_threads_change_no_bit_and_ranks_only_the_last_ones(fit):
    dense, known = planted((2500, 6, 7), 2, 0.4)
    values, options = dense[tuple(known.T)], {"shape": dense.shape, "rank": 2, "max_iterations": 6}
    alone = [set_threads(threads) or fit(known, values, **options) for threads in (1, 3, 0)]
    assert len({np.concatenate(model.factors).tobytes() for model in alone}) == 1

    def on_rank(ranks):
        own = slice(ranks.rank, None, 2) if ranks.rank < 2 else slice(0)
        return fit(known[own], values[own], ranks=ranks, **options)

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(on_rank, _native.open_threads(3)))
    assert len({np.concatenate(model.factors).tobytes() for model in together}) == 1
    np.testing.assert_allclose(together[0].factors[0], alone[0].factors[0], atol=1e-7)


def test_frostt_files_are_read_as_people_save_them(tmp_path):
    lines = ["# Café", "1 1 2 1.5", "", "2\t3  1 -2e0 ", "1 1 2 1"]
    files = {
        "plain.tns": "\n".join([*lines, ""]).encode(),
        "windows.tns": "\r\n".join(lines).encode("utf-8-sig"),
        "latin.tns.gz": gzip.compress("\n".join(lines).encode("latin-1")),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        tensor = Tensor(tmp_path / name)
        assert tensor.shape == (2, 3, 2)
        assert tensor.mttkrp([None, np.ones((3, 1)), [[1], [10]]], 0).tolist() == [[25], [-2]]
    for broken in ("", "1 1 1 1\n1 1 1", "0 1 1 1", "1.5 1 1 1", "1,1,1,1"):
        (tmp_path / "broken.tns").write_text(broken)
        with pytest.raises(TareError, match=r"broken\.tns: "):
            cp(tmp_path / "broken.tns")


ONE = [[0, 1, 2]], [1.0]
MODEL = CP(np.ones(2), [np.ones((3, 2))] * 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cp([[0, 1]], [1]), "3 to 5 modes"),
        (lambda: cp(*ONE, (1, 2, 2)), "index 2 in mode 2"),
        (lambda: cp([[0, -1, 2]], [1]), "index -1 in mode 1"),
        (lambda: cp(*ONE, (3, 3, 3, 3)), r"expected \[entries, 4\]"),
        (lambda: cp(ONE[0], [1, 2]), "3 indices have 2 values"),
        (lambda: cp(ONE[0], [np.nan]), "entry 0 has the value nan"),
        (lambda: cp(ONE[0]), "indices and values"),
        (lambda: cp(*ONE, rank=0), "rank is 0"),
        (lambda: cp(*ONE, (2_000_000_000,) * 3), "GB of memory"),
        (lambda: cp(*ONE, init=MODEL), "mode 0 has size 3 in the model, but 1"),
        (lambda: complete(*ONE, regularization=-1), "above 0"),
        (lambda: MODEL.predict([[0, 0, 3]]), "index 3 in mode 2"),
        (lambda: MODEL.update(*ONE, (3, 2, 3)), "mode 1 has size 3"),
        (
            lambda: Tensor(*ONE).mttkrp(MODEL.factors, 0),
            r"mode 1 is F64 \[3, 2\]; expected F64 \[2, 2\]",
        ),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(TareError, match=message):
        call()
