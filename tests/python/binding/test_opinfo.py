"""PyTorch's own samples for its operator."""

import pytest
import torch

import tilewave
from checks import every_dtype, kept_weights
from reference import (
    NAMES,
    allowed_ratio,
    assert_served,
    exact_results_and_pytorchs_errors,
    forward_and_backward,
    largest_error,
)

pytestmark = pytest.mark.gpu


def samples(dtype):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    return list(info.sample_inputs("cuda", dtype, requires_grad=True))


@every_dtype
def test_values_and_gradients(attention, dtype):
    all_samples = samples(dtype)
    ours, pytorchs = [], []
    for index, sample in enumerate(all_samples):
        q, k, v = sample.input, *sample.args
        leading = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2])
        tensors = (q, k, v, q.new_empty(*leading, q.size(-2), v.size(-1)).normal_())
        options = dict(sample.kwargs)
        if options["dropout_p"]:
            options["kept"], _ = kept_weights(q, k, v, options["dropout_p"])

        tilewave.stats(reset=True)
        results = forward_and_backward(attention, *tensors, **sample.kwargs)
        assert_served(forward=1, backward=1, copies=None)
        exact, errors = exact_results_and_pytorchs_errors(*tensors, **options)
        assert [(t.shape, t.dtype) for t in results] == [(t.shape, dtype) for t in exact], index
        ours.append(list(map(largest_error, results, exact)))
        pytorchs.append(errors)

    # A sample has as few as 12 rows, so PyTorch's error is taken over all samples, as over a batch.
    limits = [
        allowed_ratio(name) * max(errors[index] for errors in pytorchs if index < len(errors))
        for index, name in enumerate(NAMES)
    ]
    lines = [
        f"{sample.summary()}: {name} has error {error:.3g}, limit {limit:.3g}"
        for sample, errors in zip(all_samples, ours, strict=True)
        for name, error, limit in zip(NAMES, errors, limits, strict=False)
        if not error <= limit
    ]
    assert not lines, "\n".join(lines)
