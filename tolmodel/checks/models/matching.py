"""Which of the candidate's names and calls belong to which of the model's."""

from collections import Counter
from collections.abc import Collection, Mapping

from tolmodel.checks.models.recording import Call, Recording, plain_name
from tolmodel.errors import suggestion


def renamed(
    given: Collection[str], own: Collection[str], names: Mapping[str, str]
) -> dict[str, str]:
    """The model's name for each of the candidate's that has one.

    An entry of `names` also renames the modules below it. A wrapper around the whole candidate,
    such as DistributedDataParallel, is seen through.
    """
    stated = {plain_name(old): plain_name(new) for old, new in names.items()}
    for new in stated.values():
        if new not in own:
            nearest = suggestion(new, own).partition("Choices")[0]
            raise ValueError(
                f"names maps to {new!r}, which is no module of model. {nearest}".strip()
            )
    if "" not in stated.values() and (wrapper := _wrapper(given, own, stated)):
        stated[wrapper] = ""
        # What the wrapper returns is what its user gets.
        given = [name for name in given if name != wrapper or "" not in given]
    found: dict[str, str] = {}
    # Where two lead to one module, the one that is stated more closely has it.
    for name in sorted(given, key=lambda name: (name not in stated, _prefix(name, stated) is None)):
        if (new := _translated(name, stated)) in own:
            found.setdefault(new, name)
    return {old: new for new, old in found.items()}


def _prefix(name: str, stated: Mapping[str, str]) -> str | None:
    while name and name not in stated:
        name = name.rpartition(".")[0]
    return name if name in stated else None


def _translated(name: str, stated: Mapping[str, str]) -> str:
    if (old := _prefix(name, stated)) is None:
        return name
    return f"{stated[old]}.{name[len(old) :].lstrip('.')}".strip(".")


def _wrapper(given: Collection[str], own: Collection[str], stated: Mapping[str, str]) -> str:
    """The prefix without which most names are the model's."""
    matches = Counter({"": sum(_translated(x, stated) in own for x in given if x)})
    for name in given:
        parts = name.split(".")
        for cut in range(1, len(parts)):
            matches[".".join(parts[:cut])] += ".".join(parts[cut:]) in own
    prefix, count = matches.most_common(1)[0]
    # A part of the model, such as its encoder, may well have names that the whole has too.
    return prefix if count > matches[""] * (2 if prefix in own else 1) else ""


def paired(recording: Recording, name: str, calls: int, single: bool) -> list[list[Call]] | None:
    """For each of the model's calls, the candidate's: several where it works in steps or chunks.

    None if their numbers do not tell which is which. `single`: the module returns one tensor.
    """
    found = recording[name]
    if len(found) == 1 and found[0].listed and single:
        found = [Call({"": x}) for x in found[0].outputs.values()]
    return None if len(found) % calls else [found[i::calls] for i in range(calls)]
