"""PyTorch's own samples for its operator."""

import pytest
import torch

import tilewave
from accuracy import NAMES, allowed_ratio, by_name, exact_results_and_pytorchs_errors, largest
from calls import forward_and_backward, kept_weights, sdpa_call
from checks import assert_served, every_dtype
from reference import differences

pytestmark = pytest.mark.gpu


def samples(dtype):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    return list(info.sample_inputs("cuda", dtype, requires_grad=True))


@every_dtype
def test_values_and_gradients(attention, dtype):
    ours, pytorchs = [], []
    for sample in samples(dtype):
        q, k, v = sample.input, *sample.args
        leading = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2])
        tensors = (q, k, v, q.new_empty(*leading, q.size(-2), v.size(-1)).normal_())
        call = sdpa_call(*tensors, **sample.kwargs)
        if sample.kwargs["dropout_p"]:
            call = call.but(kept=kept_weights(call)[0])

        tilewave.stats(reset=True)
        results = by_name(forward_and_backward(attention, *tensors, **sample.kwargs))
        assert_served(forward=1, backward=1, copies=None)
        exact, errors = exact_results_and_pytorchs_errors(call)
        for name, result in results.items():
            assert (result.shape, result.dtype) == (exact[name].shape, dtype), sample.summary()
            ours.append((sample, name, largest(differences(result, exact[name]))))
        pytorchs.append(errors)

    # A sample has as few as 12 rows, so PyTorch's error is taken over all samples, as over a batch.
    limits = {name: allowed_ratio(name) * max(e.get(name, 0) for e in pytorchs) for name in NAMES}
    lines = [
        f"{sample.summary()}: {name} has error {error:.3g}, limit {limits[name]:.3g}"
        for sample, name, error in ours
        if not error <= limits[name]
    ]
    assert not lines, "\n".join(lines)
