import io
import itertools

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

import sketchjax as sj
from sketchjax.losses import L2
from sketchjax.stream.source import Source

A, b = np.ones((4, 2)), np.ones(4)
HOLE = np.array([1, 1, np.nan, 1])


def read(source):
    source.open()
    return list(source.chunks())


def labelled(blocks):
    return Source(blocks, "test", labelled=True, once=False)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ((np.ones((4, 3)), b), "A in block 1 has 3 columns"),
        ((b, b), "A in block 1 must be two-dimensional"),
        ((A, b[:3]), "b in block 1 must have shape"),
        ((A, A), r"b in block 1 must have shape \(4,\)"),
        ((A, b, b[:3]), "weights in block 1 must have shape"),
        ((A * HOLE[:, None], b), "A holds NaN or infinity in block 1, first in its row 2"),
        ((A, HOLE), "b holds NaN or infinity in block 1, first in its row 2"),
        ((A, b, -b), "negative or not finite in block 1"),
        ((A.astype(str), b), "A in block 1 must be numeric"),
        (A, "block 1 must be a tuple"),
    ],
)
@pytest.mark.parametrize("first", [A, scipy.sparse.csr_array(A)])
def test_a_bad_block_is_named(first, block, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(labelled([(first, b), block]))


def test_frames_must_keep_their_columns():
    frame = pd.DataFrame(A, columns=["x", "y"])
    with pytest.raises(ValueError, match="block 1 has the columns"):
        read(labelled([(frame, b), (frame[["y", "x"]], b)]))


@pytest.mark.parametrize("dtype", ["boolean", "Int64", "Float32"])
def test_a_nullable_column_may_be_missing_at_weight_zero(dtype):
    frame = pd.DataFrame({"x": b, "y": pd.array([1, 0, None, 1], dtype)})
    (chunk,) = read(labelled([(frame, frame["y"], HOLE == 1)]))
    assert chunk["A"][:, 1].tolist() == chunk["b"][:, 0].tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match="NaN or infinity in block 0, first in its row 2"):
        read(labelled([(frame, b)]))


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ([(A, b), (-A, b)], "block 1 has changed"),
        ([(A, b), (A, b, 2 * b)], "block 1 has changed"),
        ([(A, b)] * 3, "block 2 has changed"),
        ([(A, b)], "block 1 is missing from pass 2"),
        ([], "each pass needs a fresh iterator"),
    ],
)
def test_a_changing_source_is_noticed(later, message):
    source = labelled(iter([[(A, b)] * 2, later]).__next__)
    read(source)
    with pytest.raises(ValueError, match=message):
        list(source.chunks())


def test_a_source_may_reuse_its_buffer_and_mix_formats():
    def blocks():
        buffer = np.zeros((2, 2))
        for value in 1, 2:
            buffer[:] = value
            yield buffer
        yield BCOO((np.full(4, 3.0), np.argwhere(A[:2])), shape=(2, 2))
        yield from (scipy.sparse.coo_matrix(4 * A[:2]), [[5, 5]] * 2)

    (chunk,) = read(Source(blocks, "test", labelled=False, once=False))
    np.testing.assert_array_equal(chunk["A"].ravel(), np.repeat([1, 2, 3, 4, 5], 4))


def test_an_iterator_is_refused_unread(key):
    blocks = itertools.repeat((A, b), 2)
    with pytest.raises(TypeError, match="only once"):
        sj.stream.regress(key, blocks)
    with pytest.raises(TypeError, match="only once"):
        sj.stream.svd(key, blocks, 1)
    assert len(list(blocks)) == 2


@pytest.mark.parametrize(
    ("blocks", "options", "message"),
    [
        ([], {}, "no rows"),
        (A, {}, "blocks must be a list"),
        (lambda: None, {}, "the function returned NoneType"),
        ((A, b), {}, r"for a single block, pass \[\(A, b\)\]"),
        ([(A, b, 0 * b)], {}, "all weights are zero"),
        ([(np.ones((1, 2000)), b[:1])], {}, "at most 1024 columns"),
        ([(A, np.ones((4, 300)))], {}, "at most 256 columns"),
        ([(A, b)], {"scale": -1.0}, "scale must be positive"),
        ([(A, b)], {"tol": -1.0}, "tol must be positive or 0"),
        ([(A, b)], {"init": "warm"}, "init must be an earlier result"),
    ],
)
def test_refusals(key, blocks, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sj.stream.regress(key, blocks, **options)


def test_jit_is_refused(key):
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda b: sj.stream.regress(key, [(A, b)], L2()))(b)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    read(labelled([(A, b)]))
    assert ("test, pass 1" in screen.getvalue()) == terminal
