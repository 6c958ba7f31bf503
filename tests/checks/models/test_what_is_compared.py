"""Nothing is compared by mistake, or left out in silence; and the figures from end to end."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tolmodel import ToleranceWarning, locate, record

BF16 = torch.bfloat16
REAL = torch.arange(8) < torch.tensor([[6], [5]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Masked(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.proj = read, nn.Linear(32, 32)

    def forward(self, x, attention_mask):
        seen = self.read(attention_mask).reshape(2, -1, 8)
        return F.scaled_dot_product_attention(x, x / 8, self.proj(x), seen)


@pytest.mark.parametrize(
    ("mask", "read"),
    [
        (REAL.long(), lambda x: x == 1),
        (~REAL, lambda x: ~x),
        (torch.zeros(2, 8).masked_fill(~REAL, -torch.inf), lambda x: x == 0),
        (~REAL[:, None, None].expand(2, 1, 8, 8), lambda x: ~x),
    ],
    ids=["one where real", "true at padding", "additive", "four axes, true at padding"],
)
def test_a_mask_of_any_convention(mask, read):
    model, x = Masked(read), torch.randn(2, 8, 32)
    values = record(model, x, mask)["proj"]
    assert locate({"proj": values.where(REAL[..., None], torch.nan)}, model, x, mask)
    assert locate({"proj": values * (1 + REAL[..., None])}, model, x, mask).first == "proj"


def language_model():
    parts = nn.Embedding(100, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU()
    model = nn.Sequential(*parts, nn.Linear(32, 100)).to(BF16)
    return copy.deepcopy(model), model, torch.randint(100, (2, 64))


def test_settings_that_rounding_hides_are_reported():
    candidate, model, ids = language_model()
    candidate[1].eps, candidate[3].approximate = 1e-6, "tanh"
    with pytest.warns(ToleranceWarning, match="eps is 1e-06, not 1e-05.*float32"):
        found = locate(candidate, model, ids)
    assert found.differences["3"] == ("its approximate is 'tanh', not 'none'",)
    assert "approximate" in found.explain()


def test_a_quantised_weight_is_named_and_can_be_accepted():
    ao = pytest.importorskip("torchao.quantization")
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh()), torch.randn(16, 32)
    ao.quantize_(candidate := copy.deepcopy(model), ao.Int8WeightOnlyConfig())
    found = locate(candidate, model, x)
    assert found.first == "0"
    assert "quantised" in found.cause
    assert "accepted" in (found := locate(candidate, model, x, accept="0")).not_compared["0"]
    assert found
    assert locate(candidate, candidate, x).first is None
    candidate[1] = nn.Sigmoid()
    assert locate(candidate, model, x, accept=["0"]).first == "1"
    with pytest.raises(ValueError, match="no module of model"):
        locate(candidate, model, x, accept=["fc"])


@pytest.mark.parametrize("key", ["22", "2:inptu"])
def test_a_mistyped_key_is_named(key):
    _, model, ids = language_model()
    run = record(model, ids)
    with pytest.warns(ToleranceWarning, match=f"'{key}'"):
        assert key in locate({"1": run["1"], "2": run["2"], key: run["1"]}, model, ids).unmatched


@pytest.mark.parametrize("key", ["", "4", "logits"])
def test_from_the_logits_alone(key):
    candidate, model, ids = language_model()
    logits, truth = candidate(ids).detach(), copy.deepcopy(model).double()(ids).detach()
    ends = (found := locate({key: logits}, model, ids)).end_to_end
    assert (found.verdict, ends.verdict) == ("noise", "noise")
    sides = [x.double().log_softmax(-1).flatten(0, 1) for x in (logits, truth)]
    kl = F.kl_div(*sides, log_target=True, reduction="batchmean")
    assert ends.kl == pytest.approx(float(kl), rel=1e-2)
    assert ends.kl < ends.max_kl < 4 * ends.kl
    changed = (logits.argmax(-1) != truth.argmax(-1)).nonzero().tolist()
    assert [list(x.position) for x in ends.changed] == changed
    losses = [F.cross_entropy(x[:, :-1].double().mT, ids[:, 1:]) for x in (logits, truth)]
    assert ends.loss_difference == pytest.approx(float(losses[0] - losses[1]), abs=1e-6)
    json.dumps(found.to_dict(), allow_nan=False)

    candidate[2].weight.data *= 1.05
    found = locate({key: candidate(ids).detach()}, model, ids)
    assert (found.verdict, found.end_to_end.verdict) == ("suspect", "suspect")
    assert "at or before" in found.explain().splitlines()[0]


def test_one_wrong_row_of_a_norm():
    model, x = nn.Sequential(nn.LayerNorm(256)).to(BF16), (torch.randn(64, 256) + 1).to(BF16)
    (y := model(x).detach().float())[5] *= 1.02
    assert locate({"0": y.to(BF16)}, model, x).first == "0"


def test_rows_that_are_much_alike_are_not_taken_as_padded_on_the_other_side():
    class Positions(nn.Module):
        def forward(self, x):
            return x + torch.arange(12.0)[:, None]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32, bias=False), Positions())
    # The rows shrink a little, so later ones with a gain are nearer to the true first ones.
    x = torch.randn(32) * (1 - torch.arange(12.0)[:, None] / 1000).expand(2, 12, 1)
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    candidate = copy.deepcopy(model)
    candidate[0].register_forward_hook(lambda module, args, out: out * 1.02)
    found = locate(candidate, model, x, mask=mask)
    assert [m.name for m in found.modules if m.verdict != "noise"] == ["0"]


def test_one_row_of_a_large_batch_that_is_padded_on_the_other_side():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32)).to(BF16)
    x = (torch.randn(32) + torch.randn(64, 12, 32) / 32).to(BF16)
    mask = torch.ones(64, 12)
    mask[0, 7:] = 0
    moved = x.float()
    moved[0] = moved[0].roll(5, 0)
    output = F.linear(moved, model[0].weight.float(), model[0].bias.float()).detach()
    assert locate({"0": output}, model, x, mask=mask).verdict == "noise"


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = nn.Buffer(torch.rand(32), persistent=False)

    def forward(self, x):
        return (torch.arange(len(x))[:, None] * self.frequencies.float()).cos()


class Turned(nn.Module):
    """Two of its five outputs stay wide, however it is narrowed."""

    def __init__(self):
        super().__init__()
        self.rotary, self.up, self.down = Rotary(), nn.Linear(32, 32), nn.Linear(32, 32)
        self.norm = nn.LayerNorm(32)

    def forward(self, x):
        turned = (self.up(x) * self.rotary(x)).to(x.dtype)
        return self.down(self.norm(x + turned)).float()


@pytest.mark.filterwarnings("ignore:No fault shows")
@pytest.mark.parametrize("way", ["autocast", "weights", "buffers too"])
def test_a_recording_shows_how_it_was_narrowed(way):
    torch.manual_seed(0)
    model, x = Turned(), torch.randn(64, 32)
    candidate = copy.deepcopy(model).to(torch.float32 if way == "autocast" else BF16)
    if way == "weights":
        candidate.rotary.frequencies = model.rotary.frequencies
    with torch.autocast("cpu", BF16, enabled=way == "autocast"):
        run = record(candidate, x)
    found = locate(run, model, x)
    assert found.verdict == "noise", found.explain()
    assert ("under autocast" in found.explain()) == (way == "autocast")
    rounded = {"rotary": ("its frequencies is rounded to bfloat16",)}
    assert found.differences == (rounded if way == "buffers too" else {})
    run["rotary"] *= 1.02
    assert locate(run, model, x).first == "rotary"


def test_a_recording_of_a_model_that_runs_only_with_its_buffers_cast():
    class Biased(nn.Linear):
        def forward(self, x):
            return super().forward(x) + super().forward(self.table)

    torch.manual_seed(0)
    model, x = Biased(32, 32), torch.randn(16, 32)
    model.table = nn.Buffer(torch.randn(16, 32), persistent=False)
    with pytest.warns(ToleranceWarning, match="its table is rounded to bfloat16"):
        assert locate(record(copy.deepcopy(model).to(BF16), x), model, x).verdict == "noise"


def test_autocast_where_most_outputs_stay_wide():
    model = nn.Sequential(nn.LayerNorm(32), nn.Tanh(), nn.LayerNorm(32), nn.Linear(32, 32))
    with torch.autocast("cpu", BF16):
        run = record(model, x := torch.randn(16, 32))
    assert locate(run, model, x)


def test_an_output_in_eight_bits():
    class Quantiser(nn.Module):
        def forward(self, x):
            return (x * 3).to(torch.float8_e4m3fn)

    model = nn.Sequential(nn.Linear(32, 32), Quantiser()).to(BF16)
    assert locate(model, model, torch.randn(16, 32).to(BF16)).first is None


@pytest.mark.parametrize("made_in", [torch.bool, torch.float32])
def test_the_complement_of_a_mask_is_exact(made_in):
    class Masked(nn.Linear):
        def forward(self, x):
            hidden = 1.0 - (torch.arange(16) < 12).to(made_in).to(x.dtype)
            return (super().forward(x) + hidden * torch.finfo(x.dtype).min).softmax(-1)

    torch.manual_seed(0)
    model = Masked(16, 16).to(BF16)
    assert locate(model, model, torch.randn(8, 16).to(BF16)).verdict == "noise"
