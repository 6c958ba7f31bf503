"""locate on the backward pass."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tolmodel import CheckFailed, ToleranceWarning, check, locate, record

BF16 = torch.bfloat16


def steeper(x, gain=1.02):
    """The same values, with a larger gradient."""
    x = x.clone()
    x.register_hook(lambda gradient: gradient * gain) if x.requires_grad else None
    return x


def steepen(module):
    module.register_forward_pre_hook(lambda _, args: (steeper(args[0]), *args[1:]))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act = nn.Linear(32, 48, bias=False), nn.ReLU(inplace=True)
        self.down, self.between = nn.Linear(48, 32, bias=False), lambda x: x

    def forward(self, x):
        self.act(y := self.up(x))
        y = self.down(self.between(y))
        y += x
        return y


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Embedding(40, 32), Block()
        self.head, self.call = nn.Linear(32, 40, bias=False), lambda block, x: block(x)
        self.head.weight = self.embed.weight
        self.embed.weight.data /= 4

    def forward(self, ids):
        return self.head(self.call(self.block, self.embed(ids)))


def pair(dtype=BF16):
    torch.manual_seed(0)
    model = Tied().to(dtype)
    return copy.deepcopy(model), model, torch.randint(40, (2, 16))


def suspects(found):
    return [(x.name, x.phase) for x in found.modules if x.verdict == "suspect"]


def test_a_training_step_is_clean_and_leaves_no_trace():
    candidate, model, ids = pair(torch.float32)
    for one in (candidate, model):
        one.head.weight.grad = torch.ones(40, 32)
        one.block.up.weight.register_post_accumulate_grad_hook(lambda x: x.data.zero_())
    found = locate(candidate, model, ids, loss=lambda y: F.cross_entropy(y.mT, ids))
    assert found, found.explain()
    assert {x.name for x in found.modules if x.phase == "backward"} >= {"embed", "block.act"}
    for one in (candidate, model):
        assert one.head.weight.grad.eq(1).all()
        assert one.head.weight is one.embed.weight
        assert one.block.up.weight.grad is None
        assert one.block.up.weight.any()


FAULTS = {
    "block.act": lambda m: m.block.act.register_forward_hook(
        lambda _, args, y: y.register_hook(lambda gradient: gradient * 1.02) and None
    ),
    "block.up": lambda m: m.block.up.weight.register_hook(lambda gradient: gradient * 1.02),
    "block.down": lambda m: setattr(
        m.block.down, "forward", lambda x: F.linear(x, m.block.down.weight.detach())
    ),
    "block": lambda m: setattr(m.block, "between", steeper),
    "head": lambda m: setattr(m.head, "forward", lambda x: F.linear(x, steeper(m.head.weight))),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_gradient_is_placed_in_the_module_that_makes_it(name):
    candidate, model, ids = pair()
    FAULTS[name](candidate)
    found = locate(candidate, model, ids, gradients=True)
    assert suspects(found) == [(name, "backward")], found.explain()
    assert f"{name} (backward)" in found.explain()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_and_autocast(reentrant):
    candidate, model, ids = pair(torch.float32)
    candidate.call = model.call = lambda block, x: checkpoint(block, x, use_reentrant=reentrant)
    candidate.forward = torch.autocast("cpu", BF16)(candidate.forward)
    steepen(candidate.block.down)
    found = locate(candidate, model, ids, gradients=True)
    assert suspects(found) == [("block.down", "backward")], found.explain()


def test_a_recorded_step_and_the_order_of_suspects(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    candidate, model, ids = pair()
    steepen(candidate.block.up)
    steepen(candidate.head)
    candidate.block.down.weight.data *= 1.1
    files.save_file(record(candidate, ids, loss=lambda y: y.square().sum()), tmp_path / "step")
    found = locate(files.load_file(tmp_path / "step"), model, ids, gradients=True)
    backward = [(name, "backward") for name in ("head", "block.down", "block.up")]
    assert suspects(found) == [("block.down", "forward"), *backward]


def test_a_kink_inside_one_module_is_no_fault():
    class Fused(nn.Linear):
        def forward(self, x):
            hidden = (x @ self.weight.T + self.bias) if self.steps else super().forward(x)
            return hidden.relu() @ self.weight

    torch.manual_seed(0)
    model, x = Fused(64, 256).to(BF16), torch.randn(128, 64).to(BF16)
    candidate = copy.deepcopy(model)
    candidate.steps, model.steps = True, False
    found = locate(record(candidate, x, gradients=True), model, x, gradients=True)
    assert found.first is None, found.explain()


def test_bad_arguments():
    candidate, model, ids = pair()
    with pytest.raises(TypeError, match="one value"):
        locate(candidate, model, ids, loss=lambda y: y)
    with pytest.raises(TypeError, match="loss must be a function"):
        record(candidate, ids, loss=1.0)
    with pytest.raises(ValueError, match="recording has none"):
        locate(record(candidate, ids), model, ids, gradients=True)


def test_check_leads_with_the_wrong_gradient_nearest_the_loss():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3)))
    (candidate := copy.deepcopy(model))[2].forward = lambda x: F.linear(
        steeper(x), candidate[2].weight
    )
    with pytest.raises(CheckFailed, match=r"kernel's [^,]*1\.weight, [^,]*0\.weight"):
        check(candidate, model, torch.randn(8, 16), gradients=True)


def test_a_compiled_candidate_shows_the_gradients_of_its_parameters():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)), torch.randn(16, 32)
    compiled = torch.compile(candidate := copy.deepcopy(model), backend="eager")
    assert locate(compiled, model, x, gradients=True)
    candidate[0].weight.register_hook(lambda gradient: gradient * 1.02)
    assert suspects(locate(compiled, model, x, gradients=True)) == [("0", "backward")]


def test_a_weight_that_only_the_candidate_freezes_is_warned_of():
    candidate, model, ids = pair()
    candidate.block.up.requires_grad_(False)
    with pytest.warns(ToleranceWarning, match="trains block.up.weight, but the candidate does not"):
        locate(candidate, model, ids, gradients=True)


def test_a_gain_shows_through_a_long_16_bit_sum_that_the_candidate_shares_with_eager_torch():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.LayerNorm(64)).bfloat16(), torch.randn(400, 64).bfloat16()
    candidate = copy.deepcopy(model)
    assert locate(candidate, model, x, gradients=True).first is None
    candidate[0].weight.register_hook(lambda gradient: gradient * 1.02)
    found = locate(candidate, model, x, gradients=True)
    assert found.first == "0"
    assert "roundings and all, times 1.02" in found.cause


class Gated(nn.Linear):
    wide = False

    def forward(self, x):
        y = F.linear(x.float(), self.weight.float()) if self.wide else x @ self.weight.T
        return (y * (y[:, :1] > 1)).to(x.dtype)


def test_a_threshold_that_rounding_flips_accuses_no_gradient():
    torch.manual_seed(0)
    model, x = nn.Sequential(Gated(16, 16, bias=False)).bfloat16(), torch.randn(32, 16).bfloat16()
    # In the first row, 1 + 2^-9 is over the threshold only in float32.
    model[0].weight.data[0], x[0, :2] = (torch.arange(16) < 2), torch.tensor([1, 2**-9])
    candidate = copy.deepcopy(model)
    candidate[0].wide = True
    with pytest.warns(ToleranceWarning, match="flips a decision"):
        found = locate(candidate, model, x, gradients=True)
    assert found.first is None


def test_gradients_that_underflow_ask_for_a_scaled_loss():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 16)).half(), torch.randn(8, 16).half()
    with pytest.warns(ToleranceWarning, match="scale the loss"):
        locate(model, model, x, loss=lambda y: y.float().sum() * 2**-24)
