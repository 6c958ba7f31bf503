"""Returned pairs never move unnoticed. `make pairs` rewrites the table when they should."""

import json
import warnings
from pathlib import Path

import pytest

import tolmodel

TABLE = Path(__file__).with_name("pairs.json")
PINNED = json.loads(TABLE.read_text())


def pair(call):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tolmodel.ToleranceWarning)
        return list(eval(f"recommend({call})", {x: getattr(tolmodel, x) for x in tolmodel.__all__}))


@pytest.mark.parametrize("call", PINNED)
def test_the_pair_has_not_moved(call):
    # Another processor's arithmetic may end a search one step away.
    assert pair(call) == pytest.approx(PINNED[call], rel=0.02, abs=0)


if __name__ == "__main__":
    lines = [f"  {json.dumps(call)}: {json.dumps(pair(call))}" for call in PINNED]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
