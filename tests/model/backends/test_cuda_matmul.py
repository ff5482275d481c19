"""The CUDA back end's matmuls by an odd vocabulary, which are plain torch on any device."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from comparing import fast_and_plain, scored
from hypothesis import given
from hypothesis import strategies as st

from afterword.model.backends.cuda import backend
from afterword.model.backends.reference.backend import Backend
from afterword.model.forward import head


@pytest.fixture(scope="module", autouse=True)
def short_sides_are_cut_too():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "_LONG_SIDE", 16)
        yield


@given(sizes=st.tuples(*[st.integers(1, 40)] * 3), has_bias=st.booleans())
def test_a_matmul_in_two_parts_is_the_whole_one(sizes, has_bias):
    """Small integers are exact in bfloat16."""
    (tokens, inner, outputs), draw = sizes, torch.Generator().manual_seed(0)
    inputs, weight, bias = (
        torch.randint(-2, 3, shape, generator=draw).bfloat16()
        for shape in ((tokens, inner), (outputs, inner), (outputs,))
    )
    arguments = inputs, weight, bias if has_bias else None
    result = backend.CudaBackend(torch.device("cpu")).matmul(*arguments)
    assert result.equal(F.linear(*arguments))
    assert outputs < 16 or result.stride(0) % 8 == 0


def test_the_head_has_the_same_values_and_gradients_with_padded_rows(monkeypatch):
    assert tiny.VOCABULARY % 8
    policy, _ = fast_and_plain(tiny.model, False, torch.bfloat16)
    monkeypatch.setattr(backend.CudaBackend, "_add_matmul", Backend._add_matmul)  # CUDA's alone
    results = []
    for kind in (backend.CudaBackend, Backend):
        monkeypatch.setattr(head, "backend_for", kind)
        results.append((scored(policy, tiny.ragged_rows())[0].logprobs, tiny.flat_gradient(policy)))
    (ours, our_gradient), (theirs, their_gradient) = results
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)
    assert tiny.relative_gap(our_gradient, their_gradient) < 0.02
