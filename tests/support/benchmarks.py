"""The benchmarks at sizes that a test can afford."""

import pytest


@pytest.fixture
def small_benchmarks(monkeypatch):
    """A few small cases with the peers left uncompiled, and a small model."""
    from patch_models import build

    from qknorm._tools import timing
    from qknorm._tools.bench import (
        allocator,
        forms,
        grid,
        growth,
        model,
        norms,
        pairs,
        per_byte,
        serving,
        sweep,
        torch_peers,
    )

    cases = [grid.Case(op, "gemma3-1b", 2, 3, "float32") for op in ("qk_norm", "rms_norm")]
    more = [
        grid.Case("qk_norm", "flux", 1, 3, "float32"),
        grid._jax_case("gemma3-1b", 3, "float32"),
    ]
    monkeypatch.setattr(grid, "default_cases", lambda: cases)
    monkeypatch.setattr(grid, "full_cases", lambda: cases + more)
    monkeypatch.setattr(timing, "_wait_until_idle", lambda: None)
    monkeypatch.setattr(timing.gc, "collect", lambda *generation: 0)
    monkeypatch.setattr(pairs, "_NEEDS_NO_WARM_UP", 0)
    monkeypatch.setattr(per_byte, "_SIZES", dict.fromkeys(per_byte._SIZES, 30_000))
    monkeypatch.setattr(per_byte, "_MODELS", ["flux", "phi-2"])
    monkeypatch.setattr(sweep, "SWEEP", {name: forms.SWEEP[name] for name in ("d32", "d72")})
    for suite in (sweep, serving):
        monkeypatch.setattr(suite, "PAST_CACHE_BYTES", 30_000)
    monkeypatch.setattr(growth, "_TOKENS", 4)
    monkeypatch.setattr(norms, "_TOKENS", 2)
    monkeypatch.setattr(torch_peers, "_compile", lambda function: function)
    monkeypatch.setattr(allocator, "pin_thresholds", lambda: False)
    monkeypatch.setattr(model, "gemma_config", lambda: build("gemma3").config)
    monkeypatch.setattr(model, "CASES", [case._replace(tokens=8) for case in model.CASES])
