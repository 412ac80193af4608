"""The benchmarks: `suites` is their table, `runner` measures it, and `report` is the result."""
