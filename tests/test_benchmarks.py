"""A GPU is rarely at hand, so its benchmark must be known to run before one is."""

import gpu


def test_the_gpus_benchmark_prints_every_target_and_check(capsys):
    gpu.main(small=True)
    printed = capsys.readouterr().out
    assert all(row in printed for row in ("in times the floor", "Greedy", "Top-p", "In batches of 8", "As a shard"))
