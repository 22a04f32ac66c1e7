"""Plain implementations: the baselines of the benchmarks and the oracles of the tests."""
