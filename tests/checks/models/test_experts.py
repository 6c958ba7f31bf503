"""locate on mixtures of experts."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tolmodel import locate, record

BF16, WIDTH, EXPERTS = torch.bfloat16, 32, 4
pytestmark = pytest.mark.filterwarnings("ignore:No fault shows")


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH) / WIDTH**0.5)
        self.bias = nn.Buffer(torch.randn(EXPERTS) / 8)
        self.wide, self.order = False, lambda weights, chosen: (weights, chosen)

    def forward(self, x):
        logits = F.linear(x.float(), self.weight.float()) if self.wide else F.linear(x, self.weight)
        chosen = (logits.sigmoid() + self.bias).topk(2).indices
        return self.order(logits.gather(1, chosen).softmax(-1).to(x.dtype), chosen)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.rows = Router(), lambda rows: rows
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, x):
        flat = x.flatten(0, 1)
        (weights, chosen), out = self.router(flat), torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows, ranks = self.rows((chosen == number).nonzero()).T
            if len(rows):
                out.index_add_(0, rows, expert(flat[rows]) * weights[rows, ranks, None])
        return out.view_as(x)


def mixtures(tokens=16):
    torch.manual_seed(0)
    model = nn.Sequential(Mixture()).to(BF16)
    return copy.deepcopy(model), model, torch.randn(2, tokens, WIDTH).to(BF16)


def clean(found):
    assert found.verdict == "noise", found.explain()
    return {x.name for x in found.modules}


def test_a_batch_that_is_decoded_in_steps():
    candidate, model, x = mixtures()
    block = candidate[0]
    candidate.forward = lambda x: torch.cat([block(y) for y in x.split([13, 1, 1, 1], 1)], 1)
    assert {"0.router", "0.experts.3"} < clean(locate(candidate, model, x))
    block.experts[2].weight.data *= 1.05
    assert locate(record(candidate, x), model, x).first == "0.experts.2"


def test_any_order_of_rows_and_of_choices():
    candidate, model, x = mixtures()
    candidate[0].rows = lambda rows: rows.flip(0)
    candidate[0].router.order = lambda weights, chosen: (weights.flip(1), chosen.flip(1))
    found = locate(candidate, model, x, gradients=True)
    assert not found.not_compared
    clean(found)
    # The weights have to go with their choices.
    candidate[0].router.order = lambda weights, chosen: (weights, chosen.flip(1))
    assert locate(candidate, model, x).first == "0.router"


@pytest.mark.parametrize("recorded", ["every module", "the block alone"])
def test_a_near_tie_excuses_another_route_and_no_more(recorded):
    candidate, model, x = mixtures(256)
    candidate[0].router.wide = True
    routes = [one[0].router(x.flatten(0, 1))[1].sort().values for one in (candidate, model)]
    flipped = (routes[0] != routes[1]).any(1)
    assert flipped.any()

    def judged():
        run = record(candidate, x)
        return locate(run if recorded == "every module" else {"0": run["0"]}, model, x)

    clean(judged())
    larger = 1 + flipped.view(2, -1, 1).to(BF16) / 2
    candidate[0].register_forward_hook(lambda _, args, out: out * larger)
    assert judged().first == "0"


@pytest.mark.parametrize("fault", ["an expert 50 times too large", "no routing bias"])
def test_a_gross_fault_in_a_fused_block_is_suspect(fault):
    candidate, model, x = mixtures(32)
    if fault == "no routing bias":
        candidate[0].router.bias.zero_()
        assert locate(candidate, model, x).first == "0.router"
    else:
        candidate[0].experts[1].weight.data *= 50
    assert locate({"0": candidate(x).detach()}, model, x).first == "0"


def test_grouped_experts_against_a_loop():
    families = pytest.importorskip("benchmarks.models_families")
    model, ids = families.build("mixtral").to(BF16), families.text(2, 8)
    grouped, act = families.fused(model), "model.layers.0.mlp.experts.act_fn"
    assert act in clean(locate(families.Cached(grouped), model, kwargs={"input_ids": ids}))
    assert act in clean(locate(model, grouped, ids))


def test_steps_of_a_router_that_always_picks_the_same_experts():
    candidate, model, x = mixtures(6)
    for one in (candidate, model):
        one[0].router.bias[:] = torch.tensor([9, 9, 0, 0])
    block = candidate[0]
    candidate.forward = lambda x: torch.cat([block(y) for y in x.split([4, 1, 1], 1)], 1)
    assert "0.router" in clean(locate(candidate, model, x))


class Dense(nn.Module):
    """Every expert sees every row, and is given the routing weights."""

    def __init__(self):
        super().__init__()
        self.weight, self.act = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 6), nn.SiLU()

    def forward(self, x, chosen, weights):
        each = self.act(x @ self.weight)
        return (each[chosen, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)


def dense_mixtures():
    def forward(self, x):
        weights, chosen = self.router(flat := x.flatten(0, 1))
        return self.experts(flat, chosen, weights).view_as(x)

    _, model, x = mixtures()
    model[0].experts, model[0].__class__ = (
        Dense().to(BF16),
        type("", (Mixture,), {"forward": forward}),
    )
    return copy.deepcopy(model), model, x


def test_the_gradient_of_routing_weights_may_lie_in_any_order():
    candidate, model, x = dense_mixtures()
    candidate[0].router.order = lambda weights, chosen: (weights.flip(1), chosen.flip(1))
    clean(locate(candidate, model, x, gradients=True))


@pytest.mark.parametrize("name", ["weights", "gates"])
def test_a_wrong_gradient_of_routing_weights_is_placed_under_any_name(name):
    candidate, model, x = dense_mixtures()
    experts = candidate[0].experts.forward
    candidate[0].experts.forward = {
        "weights": lambda x, chosen, weights: experts(x, chosen, weights.detach()),
        "gates": lambda x, chosen, gates: experts(x, chosen, gates.detach()),
    }[name]
    found = locate(candidate, model, x, gradients=True)
    assert [m.name for m in found.modules if m.verdict == "suspect"] == ["0.experts"]


def test_a_renamed_argument_may_mean_something_else():
    def forward(self, x):
        weights, chosen = self.router(flat := x.flatten(0, 1))
        return self.experts(flat, chosen, weights * 2).view_as(x)

    candidate, model, x = dense_mixtures()
    experts = candidate[0].experts.forward
    candidate[0].__class__ = type("", (Mixture,), {"forward": forward})
    candidate[0].experts.forward = lambda x, chosen, doubled: experts(x, chosen, doubled / 2)
    clean(locate(candidate, model, x, gradients=True))


def test_steps_of_decoding_behind_an_axis_of_experts():
    candidate, model, x = dense_mixtures()
    block = candidate[0]
    candidate.forward = lambda x: torch.cat([block(y) for y in x.split([14, 1, 1], 1)], 1)
    assert "0.experts.act" in clean(locate(candidate, model, x))


def test_near_ties_do_not_excuse_the_weights_of_a_router_that_chose_alike():
    def grouped(self, x):
        scores = F.linear(x, self.weight).mul(2**-7).sigmoid()
        group = scores.view(-1, 2, 2).amax(-1).argmax(-1, keepdim=True)
        chosen = scores.where(torch.arange(EXPERTS) // 2 == group, 0).topk(1).indices
        return self.order(scores.gather(1, chosen), chosen)

    _, model, x = mixtures()
    model[0].router.__class__ = type("", (Router,), {"forward": grouped})
    candidate = copy.deepcopy(model)
    candidate[0].router.order = lambda weights, chosen: (weights * 0.3, chosen)
    assert locate(candidate, model, x).first == "0.router"
