"""The processor time and the peak memory of one call of locate on SmolLM2-135M in bf16.

python benchmarks/models_cost.py [--tokens 512] [--layers 30] [--gradients]

The candidate has fused attention, and shares the model's weights. To compare two releases, run this
same file with each on PYTHONPATH.
"""

import argparse
import copy
import resource
import time
from pathlib import Path

import torch
import transformers

import tolmodel

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=56)
    parser.add_argument("--layers", type=int, default=30, help="how many of its layers to keep")
    parser.add_argument("--gradients", action="store_true")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SOURCE, dtype=torch.bfloat16, attn_implementation="eager", num_hidden_layers=options.layers
    )
    candidate = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    candidate.set_attn_implementation("sdpa")
    text = (Path(__file__).parents[1] / "docs" / "check.md").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(SOURCE)(text, return_tensors="pt").input_ids
    inputs, keywords = {"input_ids": ids[:, : options.tokens]}, {}
    if options.gradients:
        inputs["labels"], keywords["gradients"] = inputs["input_ids"], True
    warm = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU()).bfloat16()
    tolmodel.locate(warm, warm, torch.randn(32, 32).bfloat16())  # Imports are not counted.
    start = time.process_time()
    found = tolmodel.locate(candidate, model, kwargs=inputs, **keywords)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(found.explain())
    print(f"{seconds:.1f} s, and {peak * 1024 / 1e9:.2f} GB at the peak")


if __name__ == "__main__":
    main()
