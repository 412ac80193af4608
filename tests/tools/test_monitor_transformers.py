"""The monitor on transformers' models, against the matrices of their own eager attention."""

import json
import re
import sys
import this
from codecs import decode
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from transformers import AttentionInterface, AutoConfig, AutoModel, AutoTokenizer
from watched_models import assert_figures, one_record, whole_matrix

import qknorm
from qknorm._cli import main

pytestmark = pytest.mark.filterwarnings("error:qknorm.monitor")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = GROUPED | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
SHARED_KEYS = {
    "layer_types": ["full_attention"] * 2,
    "num_kv_shared_layers": 1,
    "global_head_dim": 8,
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 4,
}
FAMILIES = {
    "gemma3_text": WINDOWED | {"query_pre_attn_scalar": 5},
    "gemma2": WINDOWED | {"query_pre_attn_scalar": 5, "attn_logit_softcapping": 2.0},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "gemma4_text": GROUPED | SHARED_KEYS,
    "qwen3": GROUPED,
    "llama": GROUPED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "bert": {},
    "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1},
}
T = 80
IDS = torch.randint(3, 64, (2, T), generator=torch.Generator().manual_seed(0))
REAL = torch.stack([torch.arange(T) >= 20, torch.arange(T) < 70])


def small(family, attention="eager"):
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = AutoModel.from_config(config, attn_implementation=attention).eval()
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return model


@torch.no_grad()
def expected(model, real=None, **inputs):
    """`model` has eager attention. `real` marks the queries that count."""
    file, figures = sys.modules[type(model).__module__], {}
    eager, names = file.eager_attention_forward, {m: n for n, m in model.named_modules()}

    def recording(module, q, k, v, attention_mask, **options):
        output, p = eager(module, q, k, v, attention_mask, **options)
        q, k, p = q.double(), k.double().repeat_interleave(q.shape[1] // k.shape[1], 1), p.double()
        counts = torch.ones(len(q), q.shape[2], dtype=torch.bool) if real is None else real
        seen = counts[:, None, :, None] & (True if attention_mask is None else attention_mask == 0)
        seen = seen.expand_as(p)[:, 0]
        if hasattr(module, "sinks"):
            p = torch.cat([p, (1 - p.sum(-1, keepdim=True)).clamp_min(0)], -1)
        logits, q, k, p = (x.transpose(0, 1) for x in (q @ k.mT * options["scaling"], q, k, p))
        figures[names[module]] = [
            logits[:, seen].amax(-1),
            torch.special.entr(p).sum(-1)[:, counts].mean(-1),
            q[:, counts].square().mean((1, 2)).sqrt(),
            k[:, seen.any(1)].square().mean((1, 2)).sqrt(),
        ]
        return output, None

    with mock.patch.object(file, "eager_attention_forward", recording):
        model(**inputs)
    return figures


@torch.no_grad()
def check(model, figures, **inputs):
    with qknorm.monitor(model) as m:
        output = model(**inputs)
    (record,) = m.records
    assert list(record.layers) == list(figures)
    for name, heads in record.layers.items():
        # Both sides take an entropy near zero from float32 probabilities near 1.
        np.testing.assert_allclose(heads, torch.stack(figures[name]), 1e-4, 2**-23, err_msg=name)
    return output.last_hidden_state


CASES = [(family, "eager") for family in FAMILIES]
CASES += [(family, "sdpa") for family in FAMILIES if family not in ("gemma2", "gpt_oss")]


@pytest.mark.parametrize(("family", "attention"), CASES)
@pytest.mark.parametrize("real", [None, REAL], ids=["whole", "padded"])
def test_the_figures_are_those_of_the_whole_matrix(family, attention, real):
    inputs = {"input_ids": IDS, "attention_mask": real}
    if family == "t5":
        inputs |= {"decoder_input_ids": IDS, "decoder_attention_mask": real}
    figures = expected(small(family), real, **inputs)
    if family == "t5" and real is not None:  # cross-attention is told of no padded queries
        cross = "decoder.block.0.layer.1.EncDecAttention"
        inputs["decoder_attention_mask"] = None
        figures = expected(small(family), real, **inputs)
        figures |= {k: v for k, v in expected(small(family), **inputs).items() if "decoder" in k}
        assert cross in figures
    model = small(family, attention)
    with torch.no_grad():
        assert torch.equal(check(model, figures, **inputs), model(**inputs).last_hidden_state)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3"])
def test_a_patched_model_has_the_figures_of_the_unpatched_one(family):
    model, inputs = small(family, "sdpa"), {"input_ids": IDS, "attention_mask": REAL}
    assert len(qknorm.patch(model).fused) == 2
    with torch.no_grad():
        output = check(model, expected(small(family), REAL, **inputs), **inputs)
        assert torch.equal(output, model(**inputs).last_hidden_state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_patched_model_trains_to_the_same_bits_under_checkpointing(reentrant):
    def run(watched):
        model = small("qwen3", "sdpa").train()
        assert len(qknorm.patch(model).fused) == 2
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        m = qknorm.monitor(model, optimizer=optimizer)
        with m if watched else nullcontext():
            for _ in range(2):
                model(IDS, REAL, use_cache=False).last_hidden_state[..., 0].mean().backward()
                optimizer.step()
        assert [len(record.layers) for record in m.records] == [2, 2] * watched
        return model.parameters()

    assert all(map(torch.equal, run(True), run(False)))


@pytest.mark.parametrize("new", [1, 5])
@torch.no_grad()
def test_queries_are_measured_against_the_keys_in_the_cache(new):
    last = (torch.arange(T) >= T - new).expand(2, T)
    figures, model = (
        expected(small("gemma3_text"), last, input_ids=IDS),
        small("gemma3_text", "sdpa"),
    )
    cache = model(IDS[:, :-new], use_cache=True).past_key_values
    check(model, figures, input_ids=IDS[:, -new:], past_key_values=cache)


def test_the_empty_slots_of_a_static_cache_are_left_out():
    model = small("llama", "sdpa")
    cache = transformers.StaticCache(model.config, max_cache_len=100)
    check(model, expected(small("llama"), input_ids=IDS), input_ids=IDS, past_key_values=cache)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma4_text"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("static", "past", "real"),
    [(True, 0, 2), (True, 12, 2), (False, 2, 2), (False, 12, 1), (False, 3, 0), (True, 3, 0)],
)
@torch.no_grad()
def test_padded_queries_are_left_out_when_keys_outnumber_them(
    family, attention, static, past, real
):
    """After `past` tokens come four, of which `real` are real."""
    model, mask = small(family, attention), (torch.arange(past + 4) < past + real)[None]
    model.embed_tokens.weight[0] = 0  # as a padding token's often is
    new = mask & (torch.arange(past + 4) >= past)
    for padding in (0, 9):
        ids = IDS[:1, : past + 4].where(mask, padding)
        cache = transformers.DynamicCache(config=model.config)
        cache = transformers.StaticCache(model.config, max_cache_len=20) if static else cache
        if past:
            model(ids[:, :past], past_key_values=cache)
        inputs = {"input_ids": ids[:, past:], "attention_mask": mask, "past_key_values": cache}
        if real:
            check(model, expected(small(family), new, input_ids=ids, attention_mask=mask), **inputs)
        else:
            with pytest.warns(RuntimeWarning, match="no attention"), qknorm.monitor(model):
                model(**inputs)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attentions_block_mask_is_honoured():
    inputs = {"input_ids": IDS, "attention_mask": REAL}
    figures, model = expected(small("gemma2"), REAL, **inputs), small("gemma2", "flex_attention")
    with torch.compiler.set_stance("force_eager"):
        check(model, figures, **inputs)


PACKED = {"input_ids": IDS[:1], "position_ids": (torch.arange(T) % 30)[None], "use_cache": False}


@pytest.mark.parametrize(
    ("inputs", "more"),
    [
        ({"input_ids": IDS}, {}),
        ({"input_ids": IDS, "attention_mask": REAL}, {}),
        (PACKED, {}),
        (PACKED, {"cu_seq_lens_q": torch.tensor([0, 30, 60, T], dtype=torch.int32)}),
    ],
    ids=["whole", "padded", "packed", "packed with starts"],
)
def test_flash_attentions_arguments_mean_the_same_mask(inputs, more, monkeypatch):
    """FlashAttention needs a GPU. A stand-in gets its arguments and returns eager's outputs."""
    model, outputs = small("gemma3_text"), []
    for layer in model.layers:
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: outputs.append(args[0]))
    figures = expected(model, inputs.get("attention_mask"), **inputs)
    stand_in = mock.Mock(side_effect=[(output, None) for output in outputs])
    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", stand_in)
    model.config._attn_implementation_internal = "flash_attention_2"
    check(model, figures, **inputs, **more)
    assert stand_in.call_count == 2


@pytest.mark.parametrize(("window", "causal"), [((3, 5), False), ((3, 5), True), ((-1, 2), False)])
@torch.no_grad()
def test_flash_attentions_window_may_have_two_sides(window, causal, monkeypatch):
    model, heads = small("llama"), []
    stand_in = mock.Mock(side_effect=lambda _, q, k, *a, **o: (heads.append((q, k)) or q, None))
    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", stand_in)
    model.config._attn_implementation_internal = "flash_attention_2"
    record = one_record(model, IDS, sliding_window=window, is_causal=causal)
    seen = torch.ones(T, T, dtype=torch.bool).tril(0 if causal else window[1])
    seen = seen if window[0] < 0 else seen.triu(-window[0])
    names = ("layers.0.self_attn", "layers.1.self_attn")
    assert_figures(record, {n: whole_matrix(*x, seen) for n, x in zip(names, heads, strict=True)})


def test_unknown_attention_is_left_out_with_a_warning(monkeypatch):
    model = small("llama")
    monkeypatch.setitem(AttentionInterface._global_mapping, "mine", lambda _, q, *a, **k: (q, None))
    model.config._attn_implementation_internal = "mine"
    with pytest.warns(RuntimeWarning, match="'mine' attention"), qknorm.monitor(model) as m:
        model(IDS)
    assert not m.records


def test_unknown_attention_that_calls_pytorchs_is_seen(monkeypatch):
    model, sdpa = small("llama"), AttentionInterface._global_mapping["sdpa"]
    figures = expected(model, input_ids=IDS)
    monkeypatch.setitem(AttentionInterface._global_mapping, "mine", sdpa)
    model.config._attn_implementation_internal = "mine"
    check(model, figures, input_ids=IDS)


def test_each_pass_of_generate_is_a_step_even_through_a_wrapper():
    model = transformers.AutoModelForCausalLM.from_config(small("llama").config)
    with qknorm.monitor(torch.nn.Sequential(model)) as m:
        model.generate(IDS, min_new_tokens=3, max_new_tokens=3)
    assert [record.step for record in m.records] == [0, 1, 2]


def test_monitors_see_only_their_own_model_and_restore_transformers():
    look_up, teacher, student = AttentionInterface.get_interface, small("llama"), small("qwen3")
    student.layers[0].register_forward_hook(lambda *_: teacher(IDS) and None)
    figures = expected(small("qwen3"), input_ids=IDS)
    with qknorm.monitor(teacher) as m:
        check(student, figures, input_ids=IDS)
    assert m.step == 1 and AttentionInterface.get_interface is look_up


def test_smollm2_on_real_text_has_the_figures_of_the_whole_matrix():
    try:
        model = AutoModel.from_pretrained(SMOLLM, dtype=torch.float32, attn_implementation="eager")
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    except OSError as error:
        pytest.skip(f"{SMOLLM} cannot be downloaded: {error}")
    inputs = tokenizer(decode(this.s, "rot13"), return_tensors="pt")  # the Zen of Python
    figures = expected(model, **inputs)
    assert len(figures) == 30 and inputs["input_ids"].shape[1] > 128
    model.set_attn_implementation("sdpa")
    check(model, figures, **inputs)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A small Gemma 3 in the folder `model`, whose tokens are the numbers to 63."""
    monkeypatch.chdir(tmp_path)
    model = small("gemma3_text")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model.save_pretrained("model")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("model")
    (tmp_path / r"$\é [b].txt").write_text("\r\n".join(map(str, IDS[0].tolist())), "utf-16")
    return model, ["monitor", "model", "--text", r"$\é [b].txt"]


def test_the_command_maps_the_figures_of_the_first_tokens(saved, tmp_path, capsys):
    model, command = saved
    assert main([*command, "--tokens", "50", "--json", "o.json", "--plot", "o.png"]) == 0
    report, lines = json.loads((tmp_path / "o.json").read_text()), capsys.readouterr().out
    assert r"first 50 tokens of $\é [b].txt" in lines and "0 of 8 heads are past" in lines
    rows = [line.split() for line in lines.splitlines()]
    for i, (name, figures) in enumerate(expected(model, input_ids=IDS[:1, :50]).items()):
        found = list(report["layers"][name].values())
        np.testing.assert_allclose(found, torch.stack(figures), rtol=1e-4)
        assert [str(i), *(f"{logit:.0f}" for logit in figures[0])] in rows
    assert (tmp_path / "o.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_counts_the_heads_past_the_threshold(saved, capsys):
    model, command = saved
    logits = torch.cat([figures[0] for figures in expected(model, input_ids=IDS[:1]).values()])
    between_third_and_fourth = logits.topk(4).values[2:].mean().item()
    assert main([*command, "--threshold", str(between_third_and_fourth)]) == 0
    assert "3 of 8 heads are past" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("pickle", "model.safetensors"),
        ("cut off", "cannot be loaded"),
        ("missing weight", "lacks 1 of its weights, such as layers.0.self_attn.q_norm.weight"),
        ("no tokenizer", "tokenizer"),
        ("empty text", "is empty"),
    ],
)
def test_the_command_names_what_is_wrong_with_its_input(saved, tmp_path, capsys, fault, message):
    (model, command), weights = saved, tmp_path / "model" / "model.safetensors"
    state = model.state_dict()
    if fault == "pickle":
        torch.save(state, weights.with_name("pytorch_model.bin"))
        weights.unlink()
    elif fault == "cut off":
        weights.write_bytes(weights.read_bytes()[:-100])
    elif fault == "missing weight":
        del state["layers.0.self_attn.q_norm.weight"]
        safetensors.torch.save_file(state, weights)
    elif fault == "no tokenizer":
        for file in weights.parent.glob("tokenizer*"):
            file.unlink()
    else:
        (tmp_path / command[-1]).write_text("\n")
    assert main(command) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("file", "edit"),
    [
        ("config", lambda data: data | {"hidden_size": "wide"}),
        ("config", lambda data: data | {"hidden_activation": "none such"}),
        ("config", lambda data: data | {"num_attention_heads": 0}),
        ("config", lambda data: data | {"dtype": "float7"}),
        ("config", lambda data: data | {"intermediate_size": 8}),
        ("config", lambda data: [data]),
        ("tokenizer", lambda data: {}),
        ("tokenizer", lambda data: data | {"model": {"type": "none such"}}),
        ("tokenizer", lambda data: data | {"model": data["model"] | {"vocab": {"a": 1}}}),
    ],
)
def test_a_file_that_transformers_rejects_gets_one_line(saved, tmp_path, capsys, file, edit):
    path = tmp_path / "model" / f"{file}.json"
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))
    capsys.readouterr()
    assert main(saved[1]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("qknorm monitor: error: ") and re.search(
        "model (cannot|does not fit)", line
    )
