"""The benchmarks at sizes that a test can afford."""

from dataclasses import replace

import pytest

FORMS = {"gemma3-4b", "flux", "phi-2", "d32", "d72", "gemma3-4b/per-head"}


def _smaller(benchmark):
    def small(case):
        if case.size:
            return case.sized(30_000)
        return replace(case, tokens=min(case.tokens, 8), batch=min(case.batch, 2))

    cases = [case for case in benchmark.cases if case.model in FORMS] or benchmark.cases
    return benchmark._replace(cases=[small(case) for case in cases])


@pytest.fixture
def small_benchmarks(monkeypatch):
    """A few small cases of each benchmark with the peers left uncompiled, and small models."""
    from qknorm._tools import timing
    from qknorm._tools.bench import forms, memory, models, suites, torch_peers

    for name in ("flux", "wan", "vit-l"):
        monkeypatch.setitem(forms.FORMS, name, replace(forms.FORMS[name], heads=2, kv_heads=2))
    small = {name: [*map(_smaller, suite)] for name, suite in suites.SUITES.items()}
    monkeypatch.setattr(suites, "SUITES", small)
    monkeypatch.setattr(timing, "_wait_until_idle", lambda: None)
    monkeypatch.setattr(timing.gc, "collect", lambda *generation: 0)
    for name in ("_NEEDS_NO_WARM_UP", "_SAMPLE_SECONDS", "_SLOW_SECONDS"):
        monkeypatch.setattr(timing, name, 1e-4)
    monkeypatch.setattr(torch_peers, "compiled", lambda function: function)
    monkeypatch.setattr(memory, "pin_thresholds", lambda: False)
    layers = [replace(x, embed_dim=32, hidden_dim=32) for x in models.preset("gemma3-270m")[:2]]
    monkeypatch.setattr(models, "preset", lambda name: layers)
    monkeypatch.setattr(models, "VOCABULARY", 64)
    yield
    models._twins.cache_clear()
