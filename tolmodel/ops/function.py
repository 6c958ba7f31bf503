"""One output of a traced function. `tracing` describes and analyses it."""

from typing import Any

from tolmodel.describe.problem import Problem
from tolmodel.model.analysis import Analysis
from tolmodel.ops.base import Op, register


@register
class Function(Op):
    name = "function"
    summary = "any torch function"
    arguments = {}

    def describe(self, stated: dict[str, Any]) -> Problem:
        raise TypeError("a function is described by tracing it: call recommend_for")

    def sharper(self, problem: Problem) -> str:
        return (
            "Use tolmodel.check, which gives each element its own band; for a whole model, "
            "tolmodel.locate."
        )

    def analyse(self, problem: Problem) -> Analysis:
        raise TypeError("a function is analysed by tracing it: call recommend_for")
