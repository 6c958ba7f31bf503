"""locate on a small language model built from a configuration."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist

from tolmodel import ToleranceWarning, locate, record

transformers = pytest.importorskip("transformers")
cases = pytest.importorskip("benchmarks.models_cases")
SUBJECT, BLOCK = cases.SUBJECTS["smollm2"], "model.layers.1"


def llama(dtype=torch.bfloat16, layers=2):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        tie_word_embeddings=True,
    )
    build = transformers.AutoModelForCausalLM.from_config
    model = build(config, dtype=dtype, attn_implementation="eager").eval()
    return model, torch.randint(100, (2, 12))


def clean(found):
    assert (found.first, found.verdict) == (None, "noise"), found.explain()
    return {x.name for x in found.modules}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fused_attention_and_left_padding_that_holds_anything(dtype):
    model, ids = llama(dtype, 1)
    mask = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
    inputs = {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": ids.where(mask.roll(1, 1) * mask > 0, -100),
    }
    recorded = record(cases.twin(model), kwargs=inputs)
    for x in recorded.values():
        if x.shape[:2] == mask.shape:
            x[1, :3], x[1, 3:5] = torch.nan, 6e4
    found = locate(recorded, model, kwargs=inputs)
    assert "model.layers.0.self_attn.o_proj" in clean(found)
    assert not found.not_compared
    assert "5 of the 24 positions of attention_mask" in found.explain()
    recorded["model.norm"][1, 5] *= 1.2
    assert locate(recorded, model, kwargs=inputs).first == "model.norm"


def test_a_loss_that_reads_left_padding():
    model, ids = llama(torch.float32, 1)
    mask = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
    # The last padded position predicts the first token, and attends to nothing.
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}
    with pytest.warns(ToleranceWarning, match="the loss reads padded positions"):
        assert locate(cases.twin(model), model, kwargs=inputs, gradients=True).first is None
    # Padding on the right attends to real tokens, so both sides agree there and a fault shows.
    inputs |= {"attention_mask": mask.flip(1), "labels": ids}
    candidate = cases.twin(copy.deepcopy(model))
    candidate.model.layers[0].self_attn.v_proj.weight.register_hook(lambda x: x * 1.02)
    found = locate(candidate, model, kwargs=inputs, gradients=True)
    assert found.first == "model.layers.0.self_attn.v_proj"


def test_other_batching_and_padding():
    model, ids = llama(layers=1)
    inputs = {
        "input_ids": ids,
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [7]])).long(),
    }
    assert "model.norm" in clean(locate(cases.OneByOne(cases.twin(model)), model, kwargs=inputs))
    # The candidate pads on the left, and further.
    moved = {
        name: torch.stack(
            [
                row.roll(shift)
                for row, shift in zip(torch.nn.functional.pad(x, (0, 4)), (4, 9), strict=True)
            ]
        )
        for name, x in inputs.items()
    }
    assert "model.norm" in clean(locate(record(model, kwargs=moved), model, kwargs=inputs))


def test_cached_decoding_is_clean_and_a_wrong_position_is_placed():
    """huggingface/transformers#25420: one pair on the logits passes both."""
    model, ids = llama()
    inputs = {"input_ids": ids[:1]}
    found = locate(cases.Cached(cases.twin(model)), model, kwargs=inputs)
    clean(found)
    assert not found.not_compared
    found = locate(cases.Cached(cases.twin(model), shift=1), model, kwargs=inputs)
    assert found.first == "model.rotary_emb"
    assert "4 of its 12 rows" in found.cause


def test_a_cache_that_is_passed_in_serves_both_and_stays_as_it_is():
    model, ids = llama(layers=1)
    cache = model(ids[:, :-1]).past_key_values
    clean(locate(cases.twin(model), model, ids[:, -1:], kwargs={"past_key_values": cache}))
    assert cache.get_seq_length() == 11


def test_each_fault_is_placed_in_its_own_module():
    model, ids = llama(layers=len(cases.FAULTS))
    faults = dict(zip(cases.FAULTS, SUBJECT.blocks(model), strict=True))
    candidate, places = cases.planted(model, SUBJECT, faults)
    found = locate(candidate, model, ids)
    assert [x.name for x in found.modules if x.verdict == "suspect"] == list(places.values())


def test_the_callers_autocast_does_not_round_the_expected_kl():
    model, ids = llama(torch.float32, layers=1)[0], torch.randint(100, (2, 24))
    with torch.autocast("cpu", torch.bfloat16):
        ends = locate(model, model, ids).end_to_end
    assert ends.kl < ends.max_kl < 6 * ends.kl


def test_one_tensor_for_each_layer():
    model, ids = llama()
    candidate, _ = cases.planted(model, SUBJECT, {"ReLU for the activation": BLOCK})
    recorded = record(candidate, ids)
    found = locate({name: recorded[name] for name in SUBJECT.blocks(model)}, model, ids)
    assert [x.verdict for x in found.modules] == ["noise", "suspect"]
    assert "Nothing after the last compared module" in found.explain()


def test_onnx_runtime():
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    model, ids = llama(torch.float32, 1)
    recorded = cases.through_onnx(model, {"input_ids": ids})
    assert "model.layers.0.mlp.act_fn" in clean(locate(recorded, model, ids))
    recorded["model.norm"] = recorded["model.norm"] * 1.0001
    assert locate(recorded, model, ids).first == "model.norm"


def test_tensor_parallel_on_two_ranks(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh

    def on_rank(rank):
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=2, rank=rank)
        candidate = cases.sharded(model, SUBJECT, init_device_mesh("cpu", (2,)))
        assert up in clean(locate(candidate, model, ids))
        # One rank's shard is wrong, and both must say so.
        candidate.get_submodule(up).weight.data.to_local().mul_(1 + 0.05 * rank)
        assert locate(candidate, copy.deepcopy(model), ids).first == up
        dist.destroy_process_group()

    if sys.platform != "linux":
        pytest.skip("it forks, since importing transformers again would take longer than the test")
    (model, ids), up = llama(layers=1), "model.layers.0.mlp.up_proj"
    torch.multiprocessing.start_processes(on_rank, nprocs=2, start_method="fork")
