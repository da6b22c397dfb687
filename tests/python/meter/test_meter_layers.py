"""The FLOPs of convolutions and recurrent layers, against a count of their terms."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from flop_counts import alike, cpu_and_meta, cpu_stubs, measure

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using padding='same'", "ignore:LSTM with projections is not supported"
)


def random_convolution(rng, dims, transposed):
    def each(low, high):
        return [rng.randint(low, high) for _ in range(dims)]

    groups, inputs, outputs = (rng.randint(1, 3) for _ in range(3))
    options = {"stride": each(1, 3), "padding": each(0, 2), "dilation": each(1, 2)}
    if transposed:
        options["output_padding"] = [rng.randrange(stride) for stride in options["stride"]]
    elif rng.random() < 0.3:
        options |= {"stride": 1, "padding": "same"}
    batch = rng.choice([[], [1], [2], [3]])
    channels = [groups * inputs, outputs] if transposed else [groups * outputs, inputs]
    shapes = [*batch, groups * inputs, *each(7, 9)], [*channels, *each(1, 4)], [groups * outputs]
    return shapes, options | {"groups": groups}


def convolution_flops(x, weight, out, transposed):
    """An output sums over one filter. Transposed, an input is spread by one."""
    return 2 * (x if transposed else out).numel() * math.prod(weight.shape[1:])


@cpu_and_meta
@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_convolutions_count_only_the_gradients_asked_for(dims, transposed, device):
    rng = random.Random(f"{dims} {transposed}")
    convolve = getattr(F, f"conv{'_transpose' * transposed}{dims}d")
    for needs in 2 * list(itertools.product([False, True], repeat=3)):
        shapes, options = random_convolution(rng, dims, transposed)
        x, weight, bias = (
            torch.ones(shape, device=device, requires_grad=need)
            for shape, need in zip(shapes, needs, strict=True)
        )
        forward = convolution_flops(x, weight, convolve(x, weight, **options), transposed)
        expected = alike(forward), alike(sum(needs[:2]) * forward)
        assert measure(convolve, x, weight, bias, **options).passes == expected, (shapes, options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_an_unpadded_convolution_of_ones_sums_to_its_terms(convolve, device):
    x, weight = torch.ones(2, 6, 9, 11), torch.ones(6, 3, 2, 3)
    options = {"stride": (2, 1), "dilation": (1, 2), "groups": 2}
    forward = 2 * int(convolve(x.double(), weight.double(), **options).sum())
    tensors = (t.to(device).requires_grad_() for t in (x, weight))
    assert measure(convolve, *tensors, **options).passes == (alike(forward), alike(2 * forward))


def test_a_first_layer_costs_the_same_in_both_passes():
    x = torch.empty(23, 32, 135, 240, device="meta")
    weight = torch.empty(64, 32, 3, 3, device="meta", requires_grad=True)
    assert measure(F.conv2d, x, weight).passes == (alike(26_838_540_288), alike(26_838_540_288))


@cpu_and_meta
def test_the_weight_gradient_of_a_depthwise_convolution_is_depthwise(device):
    layer = torch.nn.Conv2d(64, 64, 3, padding=1, groups=64, device=device)
    reading = measure(layer, torch.ones(2, 64, 30, 30, device=device, requires_grad=True))
    assert reading.passes == (alike(6_220_800 // 3), alike(2 * 6_220_800 // 3))


@cpu_and_meta
def test_a_convolution_of_an_empty_batch_costs_nothing(device):
    x = torch.ones(0, 4, 9, 9, device=device, requires_grad=True)
    assert measure(torch.nn.Conv2d(4, 6, 3, device=device), x).passes == (alike(0), alike(0))


INPUTS, HIDDEN, PROJECTED, BATCH, STEPS = 5, 7, 4, 3, 4
LENGTHS, PACKED_BATCHES = [4, 2, 1], [3, 2, 1, 1]
LAYERS = {
    "RNN": (torch.nn.RNN, {"num_layers": 2}),
    "ReLU RNN": (torch.nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
    "GRU": (torch.nn.GRU, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    "LSTM": (torch.nn.LSTM, {}),
    "LSTM without bias": (torch.nn.LSTM, {"num_layers": 2, "bias": False, "batch_first": True}),
    "deep LSTM": (torch.nn.LSTM, {"num_layers": 2, "bidirectional": True}),
    "projected LSTM": (
        torch.nn.LSTM,
        {"num_layers": 2, "bidirectional": True, "proj_size": PROJECTED},
    ),
}
# What needs a gradient: the input, the initial states, and parameters with these in their name.
NEEDS = {
    "nothing": [],
    "everything": ["input", "h0", "c0", "weight", "bias"],
    "parameters": ["weight", "bias"],
    "parameters and input": ["input", "weight", "bias"],
    "input": ["input"],
    "hidden state": ["h0"],
    "cell state": ["c0"],
    "biases": ["bias"],
    "recurrent weights": ["weight_hh"],
    "input weights": ["weight_ih"],
}
PARTLY_FROZEN = {
    "projections": ["weight_hr"],
    "second layer": ["_l1"],
    "reverse direction": ["_reverse"],
}
CASES = NEEDS | PARTLY_FROZEN
every_layer = pytest.mark.parametrize("name", LAYERS)
padded_and_packed = pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])


def recurrent_case(name, needs, packed, device):
    kind, options = LAYERS[name]
    layer = kind(INPUTS, HIDDEN, **options, device=device)
    for parameter_name, parameter in layer.named_parameters():
        parameter.requires_grad_(any(part in parameter_name for part in needs))

    def tensor(role, *shape):
        return torch.ones(shape, device=device, requires_grad=role in needs)

    x = tensor("input", *((BATCH, STEPS) if layer.batch_first else (STEPS, BATCH)), INPUTS)
    if packed:
        x = pack_padded_sequence(x, LENGTHS, layer.batch_first)
    runs = layer.num_layers * (1 + layer.bidirectional)
    state = tensor("h0", runs, BATCH, layer.proj_size or HIDDEN)
    if kind is torch.nn.LSTM:
        state = state, tensor("c0", runs, BATCH, HIDDEN)
    return layer, x, state


def unrolled_flops(layer, needs, packed):
    """Walks through the time steps as autograd would, and returns the FLOPs of both passes."""
    batches = PACKED_BATCHES if packed else [BATCH] * STEPS
    products = []  # The rows, the weight, and whether those rows need a gradient.
    x_needs = "input" in needs
    for depth in range(layer.num_layers):
        out_needs = False
        for suffix, order in [("", 1), ("_reverse", -1)][: 1 + layer.bidirectional]:
            own = {
                name.removesuffix(f"_l{depth}{suffix}"): parameter
                for name, parameter in layer.named_parameters()
                if name.endswith(f"_l{depth}{suffix}")
            }
            projection = own.pop("weight_hr", None)
            h_needs, c_needs = "h0" in needs, "c0" in needs and layer.mode == "LSTM"
            for rows in batches[::order]:
                products += [(rows, own["weight_ih"], x_needs), (rows, own["weight_hh"], h_needs)]
                h_needs |= x_needs or c_needs or any(p.requires_grad for p in own.values())
                if projection is not None:
                    products.append((rows, projection, h_needs))
                    h_needs |= projection.requires_grad
            out_needs |= h_needs
        x_needs = out_needs
    return (
        sum(2 * rows * weight.numel() for rows, weight, _ in products),
        sum(2 * rows * w.numel() * (need + w.requires_grad) for rows, w, need in products),
    )


def assert_counts_needed_gradients(name, packed, device, run=torch.nn.Module.__call__, cases=CASES):
    """Returns each case's reading, for a look at the executed backward."""
    __tracebackhide__ = True
    readings, wrong = {}, []
    for case in cases:
        layer, x, state = recurrent_case(name, CASES[case], packed, device)
        forward, backward = unrolled_flops(layer, CASES[case], packed)
        reading = readings[case] = measure(run, layer, x, state)
        if (reading.forward, reading.backward[:2]) != (alike(forward), (backward, backward)):
            wrong.append(f"{case}: expected {forward} and {backward}, got {reading.passes}")
    assert not wrong, "\n".join(wrong)
    return readings


@every_layer
@padded_and_packed
def test_unfused_recurrent_layers_execute_only_what_is_needed(name, packed, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    for reading in assert_counts_needed_gradients(name, packed, "cpu").values():
        assert reading.backward.executed == reading.backward.useful


@every_layer
def test_mkldnn_changes_no_useful_count(name):
    assert_counts_needed_gradients(name, False, "cpu")


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM", "projected LSTM"])
@padded_and_packed
def test_recurrent_layers_count_the_same_on_meta(name, packed):
    assert_counts_needed_gradients(name, packed, "meta", cases=["parameters"])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs mkldnn")
def test_mkldnn_executes_every_gradient():
    reading = measure(*recurrent_case("deep LSTM", ["input"], False, "cpu"))
    assert any("rnn" in op for op in reading.by_op)
    assert reading.backward.executed == 2 * reading.forward.executed


@pytest.mark.parametrize("mkldnn", [False, True])
def test_gradients_that_autograd_is_not_asked_for_are_not_useful(mkldnn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", mkldnn)
    layer, x, state = recurrent_case("LSTM", NEEDS["parameters and input"], False, "cpu")
    reading = measure(lambda: torch.autograd.grad(layer(x, state)[0].sum(), x))
    _, backward = unrolled_flops(layer.requires_grad_(False), ["input"], False)
    assert reading.backward.useful == backward


@cpu_and_meta
def test_an_unbatched_sequence_with_no_initial_state(device):
    layer = torch.nn.LSTM(INPUTS, HIDDEN, device=device)
    from_input, from_state = 2 * 4 * HIDDEN * INPUTS, 2 * 4 * HIDDEN * HIDDEN
    reading = measure(layer, torch.ones(STEPS, INPUTS, device=device))
    assert reading.forward == alike(STEPS * (from_input + from_state))
    assert reading.backward.useful == reading.forward.useful + (STEPS - 1) * from_state


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "gates"), [(torch.nn.RNNCell, 1), (torch.nn.GRUCell, 3), (torch.nn.LSTMCell, 4)]
)
def test_cells(kind, gates, device):
    from_input, from_state = (2 * BATCH * gates * HIDDEN * width for width in (INPUTS, HIDDEN))
    forward = from_input + from_state
    for learns, x_needs, h_needs in itertools.product([False, True], repeat=3):
        cell = kind(INPUTS, HIDDEN, device=device).requires_grad_(learns)
        x = torch.ones(BATCH, INPUTS, device=device, requires_grad=x_needs)
        h = torch.ones(BATCH, HIDDEN, device=device, requires_grad=h_needs)
        reading = measure(cell, x, (h, h) if kind is torch.nn.LSTMCell else h)
        backward = learns * forward + x_needs * from_input + h_needs * from_state
        assert reading.passes == (alike(forward), alike(backward))


def call_cudnn(layer, x, state):
    """The call that a layer makes on CUDA."""
    data, batch_sizes = (x, []) if torch.is_tensor(x) else (x.data, x.batch_sizes.tolist())
    h, c = state if layer.mode == "LSTM" else (state, None)
    weights = list(layer.parameters())
    return torch.ops.aten._cudnn_rnn(
        data,
        weights,
        len(layer.all_weights[0]),
        data.new_empty(sum(weight.numel() for weight in weights)),
        h,
        c,
        ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index(layer.mode),
        layer.hidden_size,
        layer.proj_size,
        layer.num_layers,
        layer.batch_first and not batch_sizes,
        0.0,
        True,
        layer.bidirectional,
        batch_sizes,
        None,
    )


def cudnn_forward(x, weights, stride, buffer, h, c, *options):
    out = x.new_zeros(*x.shape[:-1], h.shape[-1] * (1 + options[7]))
    reserve = x.new_empty(0, dtype=torch.uint8)
    return out, h.clone(), x.new_empty(0) if c is None else c.clone(), reserve, buffer.clone()


def cudnn_backward(x, weights, stride, buffer, h, c, *_):
    grad_c = x.new_empty(0) if c is None else c.clone()
    return x.clone(), h.clone(), grad_c, [weight.clone() for weight in weights]


def assert_weight_gradients_run_only_if_asked_for(readings):
    __tracebackhide__ = True
    for case, passes in {"input": 1, "parameters": 2, "everything": 2}.items():
        assert readings[case].backward.executed == passes * readings[case].forward.executed, case


@every_layer
@padded_and_packed
def test_cudnns_operators(name, packed):
    with cpu_stubs(_cudnn_rnn=cudnn_forward, _cudnn_rnn_backward=cudnn_backward):
        readings = assert_counts_needed_gradients(name, packed, "cpu", call_cudnn, NEEDS)
    assert_weight_gradients_run_only_if_asked_for(readings)


@pytest.mark.parametrize("case", PARTLY_FROZEN)
def test_cudnn_needs_no_gradients_before_the_first_parameter_that_learns(case):
    with cpu_stubs(_cudnn_rnn=cudnn_forward, _cudnn_rnn_backward=cudnn_backward):
        assert_counts_needed_gradients("projected LSTM", False, "cpu", call_cudnn, [case])


@every_layer
@padded_and_packed
def test_cudnns_forward_on_meta(name, packed):
    assert_counts_needed_gradients(name, packed, "meta", call_cudnn, ["nothing"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["RNN", "GRU", "projected LSTM"])
@padded_and_packed
def test_recurrent_layers_on_cudnn(name, packed):
    cases = ["input", "parameters", "everything"]
    readings = assert_counts_needed_gradients(name, packed, "cuda", cases=cases)
    assert_weight_gradients_run_only_if_asked_for(readings)
