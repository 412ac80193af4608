"""A patched layer does what its unpatched twin does, whatever its code and whatever comes later."""

import pytest
from handwritten import (
    BETWEENS,
    CALLS,
    EDITS,
    NORMS,
    PLAIN_BETWEENS,
    PLAIN_CALLS,
    PLAIN_NORMS,
    PLAIN_ROPES,
    ROPES,
    Design,
    Step,
    Twin,
    compare,
    random_design,
)
from marks import exhaustive
from patch_models import largest_error

import qknorm

QUICK_SEEDS, ALL_SEEDS = 24, 2000


def after(*edits, **call):
    """A call, and then one after each edit."""
    return Step(), *[Step(edit, **call) for edit in edits]


def assert_fused(comparison, design):
    assert (comparison.report.fused, comparison.report.norm_only) == ([""], [])
    assert not comparison.reasons
    assert len(comparison.fused_calls) == len(design.steps) and all(comparison.fused_calls)


@pytest.mark.parametrize("seed", [*range(QUICK_SEEDS), *exhaustive(*range(QUICK_SEEDS, ALL_SEEDS))])
def test_a_random_layer_keeps_its_results_and_a_plain_one_is_fused(seed, tmp_path):
    design, is_plain = random_design(seed)
    comparison = compare(design, tmp_path)
    if is_plain:
        assert_fused(comparison, design)


FUSED = {
    "a cache in a plain object": Design(after="a cache"),
    "tables sliced by a position": Design(
        rope="by position", call="method", steps=after("position")
    ),
    "mscale set later": Design(rope="mscale", call="module", steps=after("mscale")),
    "a norm that clamps its weight": Design(norm="clamped weight", steps=after("large weight")),
    "dropout in attention": Design(steps=after("train", "nothing")),
    "a view in a later branch": Design(
        projection="contiguous", after="a view", steps=after("flag")
    ),
    "a factor before the norm's result": Design(between="scale first"),
    "a module with its own tables": Design(rope="own tables", call="module"),
    "annotations and torch.transpose": Design(projection="annotated"),
    "keywords": Design(call="keywords"),
    "a function defined in each call": Design(call="inner function"),
    "a copy": Design(rope="mscale", call="module", steps=after("deepcopy", "mscale")),
}


@pytest.mark.parametrize("case", FUSED)
def test_what_is_recognised_in_full_is_fused(case, tmp_path):
    assert_fused(compare(FUSED[case], tmp_path), FUSED[case])


# With whether each step is fused, and the reason for the others.
PARTLY_FUSED = {
    "random positions in training": (
        Design(rope="random positions", call="module", steps=after("train", "eval")),
        [True, False, True],
        "calls `randperm`",
    ),
    "dynamic NTK": (
        Design(rope="dynamic NTK", call="module", steps=(Step(), Step(tokens=11), Step())),
        [True, False, True],
        "sets `length`",
    ),
    "a hook on the RoPE module": (
        Design(call="module", steps=after("hook on RoPE")),
        [True, False],
        "runs a hook on a Rotary",
    ),
    "dropout in place": (
        Design(projection="keys are values", between="dropout in place", steps=after("train")),
        [False, False],
        "`self.drop(raw_k.detach())`",
    ),
    "a position that advances": (
        Design(rope="advances", steps=after()),
        [False],
        "sets `position`",
    ),
    "a round trip through float16": (
        Design(norm="through float16", steps=after()),
        [False],
        "rounds torch.float32 heads to torch.float16",
    ),
}


@pytest.mark.parametrize("case", PARTLY_FUSED)
def test_what_is_not_runs_as_it_is_with_the_reason(case, tmp_path):
    design, fused, reason = PARTLY_FUSED[case]
    comparison = compare(design, tmp_path)
    assert [calls == 2 for calls in comparison.fused_calls] == fused
    assert reason in (" ".join(comparison.reasons) if any(fused) else str(comparison.report))


PARTS = {
    "norm": (PLAIN_NORMS, NORMS),
    "rope": (PLAIN_ROPES, ROPES),
    "between": (PLAIN_BETWEENS, BETWEENS),
    "call": (PLAIN_CALLS, CALLS),
}


NAMES = [f"{kind}: {name}" for kind in PARTS for name in PARTS[kind][1]]
SLOW = ("rope: caches", "rope: rolls the tokens")  # `patch` tries every form of table on these


@pytest.mark.parametrize("part", [*[x for x in NAMES if x not in SLOW], *exhaustive(*SLOW)])
def test_each_part_by_itself(part, tmp_path):
    kind, name = part.split(": ")
    design = Design(**{kind: name}, steps=(Step(), Step("train", 1, 11, 30, gradients=False)))
    comparison = compare(design, tmp_path)
    assert comparison.fused_calls
    if name in PARTS[kind][0]:
        assert_fused(comparison, design)


def reading_all(*edits):
    """A layer in which each edit shows."""
    return Design("reads all", "reads all", between="values", call="module", steps=after(*edits))


@pytest.mark.parametrize("edit", EDITS)
def test_each_later_edit_counts(edit, tmp_path):
    comparison = compare(reading_all(edit), tmp_path)
    assert len(comparison.fused_calls) == 2 and comparison.fused_calls[0] == 2


@pytest.mark.parametrize(
    "edit",
    [
        "mscale",
        "helper",
        *exhaustive("eps", "gain", "config", "position", "buffer", "globals", "settings"),
        *exhaustive(
            "closure", "norm's method", "helper's code", "norm's forward", "instance's forward"
        ),
        *exhaustive("new norm", "new weight", "bfloat16", "default", "layer's forward"),
    ],
)
def test_a_later_edit_counts_in_compiled_code(edit, tmp_path):
    comparison = compare(reading_all(edit), tmp_path, compiled=True)
    assert len(comparison.fused_calls) == 2 and comparison.fused_calls[0] == 2


@pytest.mark.parametrize(
    "design",
    [
        Design(rope="advances", call="module", steps=after("nothing")),
        *exhaustive(Design(rope="sets a closure", steps=after("nothing"))),
        *exhaustive(*[Design(between=name, steps=after("train")) for name in BETWEENS]),
    ],
    ids=lambda design: f"{design.rope}, {design.between}",
)
def test_what_compiled_code_itself_changes_counts(design, tmp_path):
    assert len(compare(design, tmp_path, compiled=True).fused_calls) == len(design.steps)


@pytest.mark.parametrize("ending", ["(", '"""', "\n  if"])
def test_a_file_that_is_being_edited_is_reported(tmp_path, ending):
    (path := tmp_path / "layer.py").write_text(source := Design().source())
    own, patched = Twin(path), Twin(path)
    path.write_text(source.replace("B, T, _ = x.shape", f"B, T, _ = x.shape{ending}"))
    report = qknorm.patch(patched.layer)
    assert report.norm_only == [""] and "has changed since it was imported" in str(report)
    assert largest_error(patched.take(Step(), 0)[0], own.take(Step(), 0)[0]) <= 1e-4
