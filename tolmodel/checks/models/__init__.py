"""Whole models: which module's own error is more than rounding.

The model runs once, and its ops are noted. As a module finishes, the ops since the last compared
tensors are replayed: once exactly, and 8 times with the tracer's roundings. Its output is compared
with the candidate's, and then replaced by it, so errors do not pile up. Gradients are treated alike
on the way back, and what autograd saved is replayed again, not kept for each run.

Each tensor gets the tests of `check` and an even share of `flake_rate`, and a failure gets one of
the same causes. Eight runs tell one element's variance poorly, so its row's is added to it, and a
doubtful pass is judged again from 35 runs. A tensor that eager torch reproduces holds no fault, and
gets 2. The end-to-end figures come from runs of the whole model in which nothing is replaced: 4, or
12 where those leave the verdict or the limit in doubt.

Experts. Rows are matched by their values, so experts may run grouped or one by one, on rows in any
order. A router may list its choices in any order, if their weights go with them.

A route that differs is accepted only in a row whose scores are within rounding of a tie. The model
is then made to choose as the candidate did, and that row is judged like any other. The route is
read from the outputs, so this works for a fused block too, at the cost of up to three more passes.
"""
