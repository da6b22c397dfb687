"""The planner on gloo ranks, with a simulated GPU and link whose times differ by rank."""

import os
import warnings
from contextlib import ExitStack, nullcontext
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ranks import GLOO_2, GLOO_4, on
from tilewave.distributed import _cache, _calibration, _communicators, _model, _nccl
from tilewave.distributed._call import Call
from tilewave.distributed._group import group_named
from tilewave.distributed._link import Link, uses_of
from tilewave.distributed._model import COLLECTIVES, Curve, Model, Plan, Shape, even_plan, wave_ns
from tilewave.distributed._planner import Planner

pytestmark = pytest.mark.kernels  # The model of a plan is built with them.

on_gloo = on(GLOO_2, GLOO_4)
WAVE_ELEMENTS = 128 * 128 * 256


class Product(NamedTuple):
    collective: str = "all_reduce"
    m: int | tuple[int, ...] = 8192  # Or each rank's rows, for uneven shares.
    n: int = 8192
    k: int = 4096
    outer: int = 1
    bands: int | None = None
    dtype: torch.dtype = torch.bfloat16
    keeps: bool = False

    def call(self):
        ranks, rows, shares = dist.get_world_size(), self.m, None
        if isinstance(rows, tuple):
            rows = rows[dist.get_rank()]
            shares = (rows, *[0] * (ranks - 1))
        elif self.collective == "all_gather":
            rows //= ranks
        a = torch.empty(rows, self.k, dtype=self.dtype, device="meta")
        b = a.new_empty(self.k, self.n)
        return Call(self.collective, a, b, None, self.outer, shares, shares, self.bands, self.keeps)


class Machine(NamedTuple):
    gain: float = 1.4  # Of the best plan on our kernel, over the baseline.
    cap: int | None = 8  # That plan's. None likes another for each n and k.
    chunked_gain: float = 0.5
    bytes_per_ns: int = 200
    gpu: str = "H100"
    can_signal: bool = True
    # The rest is the last rank's alone.
    variables: tuple[tuple[str, str], ...] = ()
    free_bytes: int = 1 << 36
    is_full_after_closing: bool = False  # Once communicators have been freed.
    failing_allocation: int | None = None  # Counts from 0.


class SimulatedLibrary:
    """Keeps account of each communicator's cap, and of the collectives that it has connected."""

    def __init__(self):
        self.communicators, self.has_closed = {}, False
        self._new_nccl_id, self._check_overlap = list, lambda handle: None

    def _open_overlap(self, *_):
        assert not self.communicators
        self.communicators = {0: set()}
        return 1

    def _keep_communicators(self, handle, caps):
        self.communicators = {cap: self.communicators.get(cap, set()) for cap in caps}

    def _close_overlap(self, handle):
        self.communicators, self.has_closed = {}, True


class SimulatedLink(Link):
    """Its calls only advance a clock."""

    def __init__(self, group, machine):
        super().__init__(group, torch.device("meta"))
        self.now, self.library = 0.0, SimulatedLibrary()
        self._machine, self._bytes_per_ns = machine, machine.bytes_per_ns
        self._is_last = self.group.rank == self.group.size - 1

    def _spend(self, ns):
        self.now += ns * (1 + self.group.rank / 10)

    def _gemm_ns(self, m, n, k):
        return 5000 + -(-m * n // WAVE_ELEMENTS) * k * 12

    def _serial_ns(self, call):
        (m, k), n = call.a.shape, call.b.shape[1]
        gathers = call.collective == "all_gather"
        m *= self.group.size if gathers else 1
        return self._gemm_ns(m, n, k) + 2 * m * (k if gathers else n) / self._bytes_per_ns

    def multiply(self, a, b, *_):
        self._spend(self._gemm_ns(len(a), b.shape[1], len(b)))

    def baseline(self, call):
        self._spend(self._serial_ns(call))

    def _connect(self, uses):
        self.communicators.handle_for(uses)
        for cap, collective in uses:
            self.library.communicators.setdefault(cap, set()).add(collective)

    def signalled(self, call, plan):
        """Only the last rank, the slowest, has the true figures. The others like another cap."""
        self._connect(uses_of(call.collective, plan))
        ns, best = self._serial_ns(call), self._machine.cap or 2 << hash(call.b.shape) % 4
        if self._is_last:
            self._spend(ns / self._machine.gain * (1 if plan.comm_sms == best else 1.1))
        else:
            self._spend(ns / (2 if plan.comm_sms == best else 3))

    def chunked(self, call, plan):
        slower = 1 if len(plan.band_ends) == 4 else 1.1
        self._spend(self._serial_ns(call) / self._machine.chunked_gain * slower)

    def transfer(self, collective, rows):
        def send(cap):
            if cap:
                self._connect({(cap, collective)})
            self._spend(5000 + rows.nbytes / self._bytes_per_ns)

        return send

    def side_by_side(self, first, second):
        first()

    def event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda stream: setattr(event, "ns", self.now)
        event.elapsed_time = lambda end: (end.ns - event.ns) / 1e6
        return event


class Outcome(NamedTuple):
    decisions: list
    timed: list[bool]  # For each decision: whether it used the GPU.
    exchanges: list[int]
    cache_calls: int
    warnings: list[str]
    communicators: dict  # Those that are left.

    @property
    def plans(self):
        return [decision.plan for decision in self.decisions]


def failing_at(index, make):
    """`make`, whose call of that index finds no memory."""
    calls = count()

    def allocate(*arguments, **options):
        if next(calls) == index:
            raise torch.OutOfMemoryError
        return make(*arguments, **options)

    return allocate


def plan_on_rank(folder, products, machine):
    group = group_named(dist.group.WORLD.group_name)
    rank, gpu = group.rank, machine.gpu
    own = machine if rank == group.size - 1 else Machine()
    with mock.patch.dict(os.environ, own.variables):
        link = SimulatedLink(group, machine)
    properties = SimpleNamespace(name=gpu, multi_processor_count=132 - 2 * rank, pci_bus_id=rank)
    load, store = mock.Mock(wraps=_cache.load), mock.Mock(wraps=_cache.store)
    exchange = mock.Mock(wraps=link.group.exchange)

    def free_bytes():
        return 0 if own.is_full_after_closing and link.library.has_closed else own.free_bytes

    patches = [
        mock.patch.dict(os.environ, TILEWAVE_CACHE_DIR=str(folder)),
        mock.patch.multiple(_cache, load=load, store=store, _warned=set()),
        mock.patch.object(link.group, "exchange", exchange),
        mock.patch.object(_calibration, "ops", SimpleNamespace(_banded_gemm=link.multiply)),
        mock.patch.object(_communicators, "ops", link.library),
        mock.patch.multiple(
            torch,
            zeros=failing_at(own.failing_allocation, torch.zeros),
            mm=link.multiply,
            Generator=lambda device: SimpleNamespace(manual_seed=lambda seed: None),
        ),
        mock.patch.multiple(
            torch.cuda,
            Event=link.event,
            _sleep=mock.Mock(),
            device=lambda device: nullcontext(),
            mem_get_info=lambda device: (free_bytes(), 1 << 37),
            current_stream=mock.Mock(),
            get_device_properties=lambda device: properties,
        ),
    ]
    decisions, timed, exchanges = [], [], []
    with ExitStack() as stack, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        for patch in patches:
            stack.enter_context(patch)
        planner = Planner(link, machine.can_signal)
        for product in products:
            link.now = 0
            exchange.reset_mock()
            decisions.append(planner.decide(product.call()))
            timed.append(link.now > 0)
            exchanges.append(exchange.call_count)
        left = link.library.communicators
        link.communicators.close()
    messages = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    return Outcome(decisions, timed, exchanges, load.call_count + store.call_count, messages, left)


@pytest.fixture
def plan(pool, tmp_path):
    """Rank 0's outcome from a new Planner. The others must agree, and leave the cache alone."""

    def run(*products, folder=tmp_path, **machine):
        first, *others = pool.run(plan_on_rank, folder, products, Machine(**machine))
        assert others == [first._replace(cache_calls=0, warnings=[])] * (pool.size - 1)
        return first

    return run


def uneven(pool, rows, **options):
    """An all-to-all in which the last rank has so many rows, and rank 0 has none."""
    return Product("all_to_all", (0, *[min(rows, 100)] * (pool.size - 2), rows), **options)


@on_gloo
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_all_ranks_hold_the_plan_that_is_fastest_on_the_slowest(pool, plan, collective, tmp_path):
    for cap in (4, 16):
        outcome = plan(Product(collective), cap=cap, folder=tmp_path / str(cap))
        ((chosen, why),) = outcome.decisions
        assert (chosen.comm_sms, why) == (cap, "timed at 1.40x")
        assert chosen.band_ends[-1] == (8192 if collective == "all_reduce" else 8192 // pool.size)
        assert outcome.warnings == []


@on_gloo
@pytest.mark.parametrize(("gain", "wins"), [(0.8, False), (1.029, False), (1.031, True)])
def test_the_baseline_stays_unless_a_plan_wins_by_the_margin(plan, gain, wins):
    for _ in ("timed", "cached"):
        ((chosen, why),) = plan(Product(), gain=gain).decisions
        assert (chosen is not None) == wins
        assert ("under the margin of 3%" in why) != wins


@on_gloo
def test_a_decision_is_made_once(plan):
    outcome = plan(Product(), Product())
    assert outcome.decisions[0] == outcome.decisions[1]
    assert (outcome.timed, outcome.exchanges[1]) == ([True, False], 0)


@on_gloo
def test_products_that_cannot_gain_are_not_timed(plan):
    reasons = {
        Product(m=512, n=4096): "single wave",
        Product(n=8191): "multiple of 8",
        Product(k=4095): "multiple of 8",
        Product(m=256, n=32768): "too few",
        Product("reduce_scatter", m=12000, outer=3): "not whole tiles",
    }
    outcome = plan(*reasons)
    for (chosen, why), reason in zip(outcome.decisions, reasons.values(), strict=True):
        assert chosen is None
        assert reason in why
    assert (any(outcome.timed), sum(outcome.exchanges), outcome.cache_calls) == (False, 0, 0)


@on_gloo
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_a_new_m_is_planned_with_no_timing_and_no_talk(pool, plan, collective):
    outcome = plan(*(Product(collective, m) for m in (8192, 16384, 12004)))
    assert (outcome.timed, outcome.exchanges[1:]) == ([True, False, False], [0, 0])
    parts = 1 if collective == "all_reduce" else pool.size
    assert [chosen.band_ends[-1] * parts for chosen in outcome.plans] == [8192, 16384, 12004]
    assert all("from m = 8192" in why for _, why in outcome.decisions[1:])


@on_gloo
def test_a_new_m_needs_a_wider_margin_and_learns_of_the_models_error(plan):
    timed, predicted = plan(Product(), Product(m=8704), gain=1.05).decisions
    assert timed.plan is not None
    assert predicted.plan is None
    assert "under the margin of 10%" in predicted.why


@on_gloo
def test_a_timed_m_that_leaves_sms_idle_does_not_flatter_later_plans(plan):
    products = (Product(m=m, n=4096, k=49152) for m in (1280, 16384))
    assert plan(*products, gain=1.0).plans == [None, None]


@on_gloo
def test_a_first_call_with_few_rows_does_not_speak_for_later_ones(pool, plan):
    products = (Product("all_gather", m=m, n=65536) for m in (64 * pool.size, 8192))
    assert [chosen is None for chosen in plan(*products).plans] == [True, False]


@on_gloo
def test_other_weights_and_collectives_are_timed_anew(plan):
    outcome = plan(Product(), Product(n=4096), Product(k=2048), Product("reduce_scatter"))
    assert outcome.timed == [True] * 4
    assert outcome.exchanges[1] < outcome.exchanges[3]  # Only a new collective needs curves.


@on_gloo
def test_no_plan_has_more_runs_than_the_kernel_takes(pool, plan):
    outer = 128 // pool.size - 1
    product = Product("reduce_scatter", m=pool.size * outer * 128)
    whole, in_pieces = plan(product, product._replace(outer=outer)).plans
    assert len(whole.band_ends) > 2
    assert len(in_pieces.band_ends) == 2


@on_gloo
def test_a_second_planner_reads_the_cache_and_times_nothing(plan):
    products = Product(), Product(m=16384), Product("all_gather")
    first, second = plan(*products), plan(*products, gain=0.5, bytes_per_ns=5)
    assert None not in first.plans
    assert second.plans == first.plans
    assert (second.timed, second.warnings) == ([False] * 3, [])
    assert second.decisions[0].why == "cached at 1.40x"
    assert second.cache_calls > 0


@on_gloo
def test_other_gpus_do_not_share_entries(plan):
    plan(Product())
    outcome = plan(Product(), gain=0.5, gpu="H200")
    assert (outcome.plans, outcome.timed, outcome.warnings) == ([None], [True], [])


@on_gloo
@pytest.mark.parametrize("word", ["curves", "best_plan"])
def test_a_damaged_entry_costs_a_warning_and_a_measurement(plan, tmp_path, word):
    products = Product(), Product(m=16384)
    first = plan(*products)
    (entry,) = (path for path in tmp_path.rglob("*.json") if word in path.read_text())
    entry.write_text(entry.read_text()[:-20])

    second = plan(*products)
    (message,) = second.warnings
    assert f"{entry} is damaged" in message
    assert any(second.timed)
    assert second.plans == first.plans

    third = plan(*products)
    assert (third.plans, any(third.timed), third.warnings) == (first.plans, False, [])


@on_gloo
def test_a_cache_that_cannot_be_written_costs_a_warning(plan, tmp_path):
    folder = tmp_path / "file"
    folder.touch()
    outcome = plan(Product(), folder=folder)
    (message,) = outcome.warnings
    assert "cannot write" in message
    assert outcome.plans != [None]


@on_gloo
def test_uneven_shares_are_planned_for_the_rank_with_most_rows(pool, plan):
    outcome = plan(uneven(pool, 8191), uneven(pool, 20000), uneven(pool, 9000))
    assert outcome.plans[0].band_ends[-1] == 8192 // pool.size
    assert outcome.plans == outcome.plans[:1] * 3
    assert (outcome.timed, outcome.exchanges[1:]) == ([True, False, False], [0, 0])


@on_gloo
def test_small_uneven_calls_compare_their_rows_ever_more_rarely(pool, plan):
    outcome = plan(*[uneven(pool, rows) for rows in (0, 64, 64, 64, 8192, 8192, 8192, 8192, 8192)])
    assert [count > 0 for count in outcome.exchanges] == [i in (1, 2, 4, 8) for i in range(1, 10)]
    assert [chosen is not None for chosen in outcome.plans] == [False] * 7 + [True] * 2


@on_gloo
def test_pinned_bands_are_lowered_to_what_the_rows_allow(pool, plan):
    expected = {
        Product(m=1024, bands=4): (256, 512, 768, 1024),
        Product(m=1024, bands=1): (1024,),
        Product(m=600, bands=4): (256, 512, 600),
        Product(m=1, n=3, k=5, bands=4): (1,),
        Product(m=8192, bands=2**40): tuple(range(512, 8193, 512)),
        Product("reduce_scatter", m=300 * pool.size, bands=4): (128, 256, 300),
        Product("all_gather", m=129 * pool.size, bands=4): (128, 129),
        uneven(pool, 1000, bands=3): (1, 2, 3),
        uneven(pool, 1000, bands=99): tuple(range(1, 17)),
    }
    outcome = plan(*expected)
    assert [chosen.band_ends for chosen in outcome.plans] == list(expected.values())
    assert {why for _, why in outcome.decisions} == {"pinned"}
    # The one exchange is of NCCL's id.
    assert (any(outcome.timed), sum(outcome.exchanges), outcome.cache_calls) == (False, 1, 0)
    assert list(outcome.communicators) == [8]


@on_gloo
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_only_an_adopted_plans_communicators_stay(plan, collective, tmp_path):
    for folder in (tmp_path / "won", tmp_path / "won"):  # Timed, and then cached.
        outcome = plan(Product(collective), cap=4, folder=folder)
        (chosen,) = outcome.plans
        assert (chosen.comm_sms, chosen.last_sms >= 8) == (4, True)
        last = [] if collective == "all_gather" else [chosen.last_sms]
        assert list(outcome.communicators) == [4, *last]
    assert plan(Product(collective), gain=1.0).communicators == {}


@on(GLOO_4)
def test_connections_that_were_made_only_to_measure_do_not_stay(plan):
    plan(Product("all_gather"))
    outcome = plan(Product("all_gather"), Product("all_to_all"), gain=1.0)
    assert [chosen is None for chosen in outcome.plans] == [False, True]
    assert outcome.communicators == {8: {"all_gather"}}  # Made anew, and connected again.


@on(GLOO_4)
def test_a_plan_that_cannot_connect_again_must_find_its_memory_anew(plan):
    plan(Product("all_gather"))
    products = Product("all_gather"), Product("all_to_all"), Product("all_gather")
    outcome = plan(*products, gain=1.0, is_full_after_closing=True)
    assert outcome.plans[0] is not None
    assert (outcome.decisions[2], outcome.communicators) == ((None, "rank 3 lacks the memory"), {})


@on_gloo
@pytest.mark.parametrize(
    "lack",
    [{"free_bytes": 300 << 20}, *({"failing_allocation": index} for index in (0, 3, 10, 11))],
    ids=str,
)
def test_if_one_rank_lacks_memory_to_measure_all_take_the_baseline(pool, plan, lack, tmp_path):
    outcome = plan(Product(), Product(m=16384), **lack)
    assert outcome.decisions == [(None, f"rank {pool.size - 1} lacks the memory to measure")] * 2
    assert (outcome.timed, outcome.communicators) == ([True, False], {})
    assert plan(Product()).decisions[0].why == "timed at 1.40x"  # The cache has kept no verdict.


@on(GLOO_2)
def test_a_cached_plan_needs_memory_for_its_communicators(plan):
    plan(Product())
    outcome = plan(Product(), free_bytes=300 << 20)
    assert (outcome.decisions, outcome.communicators) == ([(None, "rank 1 lacks the memory")], {})


@on(GLOO_2)
@pytest.mark.parametrize("name", ["NCCL_MIN_NCHANNELS", "NCCL_MAX_CTAS", "NCCL_MIN_P2P_NCHANNELS"])
def test_a_cap_that_one_ranks_variables_void_is_left_out(plan, name):
    (chosen,) = plan(Product(), cap=2, variables=((name, "6"),)).plans
    assert chosen.comm_sms >= 8
    outcome = plan(Product(), Product(bands=2), chunked_gain=1.2, variables=((name, "32"),))
    assert outcome.plans == [Plan(0, (2048, 4096, 6144, 8192)), Plan(0, (4096, 8192))]
    assert outcome.communicators == {}


@on_gloo
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_a_chunked_plan_is_adopted_only_if_it_is_fastest(plan, collective, tmp_path):
    for gain, chunked_gain, comm_sms in [(1.2, 1.3, 0), (1.3, 1.2, 8), (1.0, 1.02, None)]:
        folder = tmp_path / str(gain)
        outcome = plan(Product(collective), gain=gain, chunked_gain=chunked_gain, folder=folder)
        (chosen,) = outcome.plans
        assert (chosen and chosen.comm_sms) == comm_sms
        assert bool(outcome.communicators) == bool(comm_sms)


@on(GLOO_2)
@pytest.mark.parametrize(("can_signal", "dtype"), [(False, torch.bfloat16), (True, torch.float32)])
def test_other_gpus_and_dtypes_have_only_chunked_plans(plan, can_signal, dtype, tmp_path):
    products = (Product(m=m, dtype=dtype) for m in (8192, 16384, 4096))
    outcome = plan(*products, chunked_gain=1.2, can_signal=can_signal)
    timed, larger, smaller = outcome.plans
    assert (timed, smaller) == (Plan(0, (2048, 4096, 6144, 8192)), None)
    assert larger == Plan(0, (4096, 8192, 12288, 16384))
    assert (outcome.timed, outcome.communicators) == ([True, False, False], {})
    assert not any("curves" in path.read_text() for path in tmp_path.rglob("*.json"))


@on(GLOO_2)
def test_fewer_rows_than_a_chunked_winners_take_the_best_plan_that_has_a_model(plan):
    outcome = plan(Product(m=16384), Product(m=12288), gain=1.4, chunked_gain=1.5)
    assert [chosen.comm_sms for chosen in outcome.plans] == [0, 8]


@pytest.fixture
def plan_on_8_ranks(tmp_path):
    """As the last of them. The fake backend's other ranks are copies of it."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=7, world_size=8)
    yield lambda products, **machine: plan_on_rank(tmp_path, products, Machine(**machine))
    dist.destroy_process_group()


def kept_mib(outcome):
    uses = {(cap, each) for cap, used in outcome.communicators.items() for each in used}
    return _nccl.Settings.of_this_rank().projected_bytes(8, uses) >> 20


@pytest.mark.parametrize("cap", [*_nccl.CAPS, None])
def test_a_sequence_parallel_llama_on_8_ranks_overlaps_within_1_gib(plan_on_8_ranks, cap):
    """Llama 3 70B's, both passes, with two sequences of 8192 tokens."""
    width, heads, hidden, vocabulary = 8192, 8192 // 8, 28672 // 8, 128256 // 8
    layers = [("all_gather", n, width, True) for n in (heads, hidden)]
    layers += [("reduce_scatter", width, k, False) for k in (heads, hidden)]
    layers += [("all_gather", vocabulary, width, False)]
    products = [Product(c, 16384, n, k, outer=2, keeps=keeps) for c, n, k, keeps in layers]
    outcome = plan_on_8_ranks(products, cap=cap)
    assert all(why == "timed at 1.40x" for _, why in outcome.decisions)
    assert not any(chosen.is_chunked for chosen in outcome.plans)
    assert 0 < kept_mib(outcome) <= 1024


def test_no_plan_takes_the_total_over_1_gib(plan_on_8_ranks):
    products = [Product(collective) for collective in ("all_to_all", "all_reduce", "all_gather")]
    outcome = plan_on_8_ranks(products, cap=16)
    assert outcome.plans[0].comm_sms < 16  # Sends on 16 channels alone take more.
    assert outcome.plans[1].comm_sms < 16  # Alone, it would have been within the limit.
    assert 0 < kept_mib(outcome) <= 1024


def test_plans_that_one_run_had_no_room_for_are_tried_by_the_next(plan_on_8_ranks):
    assert plan_on_8_ranks([Product("all_to_all"), Product()], cap=16).plans[1].comm_sms < 16
    assert plan_on_8_ranks([Product()], cap=16).plans[0].comm_sms == 16


def test_measuring_needs_room_for_what_the_process_group_connects(plan_on_8_ranks):
    uses = {(cap, "all_reduce") for cap in _nccl.CAPS}
    ours = _nccl.Settings.of_this_rank().projected_bytes(8, uses)
    outcome = plan_on_8_ranks([Product()], free_bytes=ours + (832 << 20))
    assert outcome.decisions == [(None, "rank 0 lacks the memory to measure")]
    assert plan_on_8_ranks([Product()], free_bytes=ours + (2 << 30)).plans != [None]


def test_the_limits_in_python_are_those_of_the_library():
    def band_ends(ranks, share):
        return even_plan(Shape("reduce_scatter", ranks, ranks * share, 8, 8), 1000, 8).band_ends

    limits = _model.limits()
    assert len(band_ends(2, 1 << 20)) == limits.bands
    assert band_ends(2, 2 * limits.tile_rows) == (limits.tile_rows, 2 * limits.tile_rows)
    assert (limits.tile_columns, limits.sms) == (256, 132)
    assert len(band_ends(limits.runs, 1 << 20)) == 1
    with pytest.raises(ValueError, match=f"from 1 to {limits.runs}$"):
        band_ends(limits.runs + 1, 1 << 20)


@pytest.mark.parametrize(
    "ask",
    [
        pytest.param(lambda model, shape: model.gemm(shape), id="gemm"),
        pytest.param(lambda model, shape: model.collective(shape), id="collective"),
        pytest.param(lambda model, shape: model.predict(shape, Plan(8, (128,))), id="predict"),
        pytest.param(lambda model, shape: model.best_plans(shape), id="best_plans"),
        pytest.param(lambda _, shape: even_plan(shape, 2, 8), id="even_plan"),
        pytest.param(lambda _, shape: wave_ns(shape, 132, 1000), id="wave_ns"),
    ],
)
def test_what_the_core_refuses_is_a_value_error(ask):
    curve = Curve([[1 << 10, 1000], [1 << 20, 10_000]], drag_percent=0)
    model = Model(132, 1000, {0: curve, 8: curve})
    with pytest.raises(ValueError, match=r"^plan: m is 257, but must be a multiple of the 2 ranks"):
        ask(model, Shape("reduce_scatter", 2, 257, 8, 8))
