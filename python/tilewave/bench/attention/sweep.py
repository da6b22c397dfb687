"""`--sweep`: its points, and turns short enough for a hundred of them."""

from tilewave.bench.bursts import REST_SECONDS, Bursts
from tilewave.bench.workloads import Workload

HEAD_DIMS = (64, 128, 256)
_PAST_A_TILE = (129, 193, 257, 385, 513, 641, 1025, 2049, 4097)
LENGTHS = tuple(sorted((*(2**power for power in range(7, 16)), *_PAST_A_TILE)))
TOKENS = 16384
WIDTH = 2048

_TURN_SECONDS = 0.008
_MOST_CALLS = 3
_SHORTEST_REST_SECONDS = 0.005
_HEAD_START_SECONDS = 0.004  # Over a millisecond for the host to queue each call.


def points(head_dim: int | None = None) -> list[Workload]:
    """Every length, causal and full, at this head dim or else at the usual three."""
    return [
        Workload(
            name=f"d{dim}-{'causal' if causal else 'full'}-{length}",
            batch=max(1, TOKENS // length),
            heads=max(1, WIDTH // dim),
            kv_heads=max(1, WIDTH // dim),
            q_len=length,
            kv_len=length,
            head_dim=dim,
            causal=causal,
        )
        for dim in ([head_dim] if head_dim else HEAD_DIMS)
        for causal in (True, False)
        for length in LENGTHS
    ]


def bursts_for(point: Workload) -> Bursts:
    """Long calls come fewer to a turn. Short ones heat the card little, and need little rest."""
    seconds = point.rough_seconds()
    calls = max(1, min(_MOST_CALLS, int(_TURN_SECONDS / seconds)))
    rest_seconds = max(_SHORTEST_REST_SECONDS, min(REST_SECONDS, calls * seconds / 2))
    return Bursts(calls=calls, rest_seconds=rest_seconds, head_start_seconds=_HEAD_START_SECONDS)
