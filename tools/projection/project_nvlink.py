"""Prints the projected NVLink speed-ups of docs/speed.md, from the planner's model.

nccl_h100_nvlink.csv has the fp16 times of NCCL 2.29.2 on idle H100 SXM GPUs with no cap on its SMs,
in bytes of a rank's whole buffer and microseconds. They are from NVIDIA's ai-dynamo/aiconfigurator
(commit 095f58a, h100_sxm/comm/nccl/2.29.2/nccl_perf.parquet), copyright NVIDIA, under Apache-2.0.
"""

import csv
from pathlib import Path

from tilewave.bench.products.shapes import Sizes, standard_sizes
from tilewave.distributed._call import Collective
from tilewave.distributed._model import COLLECTIVES, Curve, Curves, Model, Shape, wave_ns

RANKS = (2, 4, 8)
SMS = 132
CAPS = (2, 4, 8, 16)
MARGIN = 1.03
# Assumed: the rate of both GEMMs, and the range of bus bandwidth that NCCL gets from each SM.
FLOPS_PER_NS = 770_000
BYTES_PER_NS_AND_SM = (20, 35)


def published(collective: Collective, ranks: int) -> list[list[int]]:
    with Path(__file__).with_name("nccl_h100_nvlink.csv").open() as file:
        return sorted(
            [int(row["bytes"]), round(float(row["microseconds"]) * 1e3)]
            for row in csv.DictReader(file)
            if (row["collective"], int(row["ranks"])) == (collective, ranks)
        )


def curves(collective: Collective, ranks: int, bandwidth: int) -> Curves:
    points = published(collective, ranks)
    latency = points[0][1]
    traffic = (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks

    def capped(sms: int) -> list[list[int]]:
        return [[b, max(ns, latency + int(b * traffic / (sms * bandwidth)))] for b, ns in points]

    return {0: Curve(points, 0), **{sms: Curve(capped(sms), 0) for sms in CAPS}}


def speed_up(collective: Collective, ranks: int, sizes: Sizes, bandwidth: int) -> float:
    shape, gemm_ns = Shape(collective, ranks, *sizes), sizes.flops // FLOPS_PER_NS
    model = Model(SMS, wave_ns(shape, SMS, gemm_ns), curves(collective, ranks, bandwidth))
    baseline = gemm_ns + model.collective(shape)
    best = max((baseline / model.predict(shape, p) for p in model.best_plans(shape)), default=1)
    return best if best >= MARGIN else 1


def main() -> None:
    print("| m x n x k | Ranks |", " | ".join(c.replace("_", "-") for c in COLLECTIVES), "|")
    print("| --- " * (2 + len(COLLECTIVES)) + "|")
    for sizes in standard_sizes():
        for ranks in RANKS:
            cells = [
                "-".join(
                    dict.fromkeys(
                        f"{speed_up(c, ranks, sizes, b):.2f}" for b in BYTES_PER_NS_AND_SM
                    )
                )
                for c in COLLECTIVES
            ]
            print(f"| {sizes if ranks == RANKS[0] else ''} | {ranks} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
