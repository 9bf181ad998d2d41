"""The part of a parameter's name that follows from its layer's place in the network."""

from __future__ import annotations

from tflayers.compiler.layer_table import EXTRA, LayerEntry


def layer_name(entry: LayerEntry) -> str:
    """The name that some parameters repeat. A unit or a branch goes by that of its owner."""
    return _own_name(next(outer for outer in entry.family if not _stands_for_owner(outer)))


def has_name_scope(entry: LayerEntry) -> bool:
    """If so, a `rec` layer adds no "rec" of its own."""
    owner = entry.parent
    is_unit = owner is not None and owner.masked_unit is entry
    return _name_scope(entry) is not None or (is_unit and owner is not None and has_name_scope(owner))


def param_scope(entry: LayerEntry, *, former: bool = False) -> str:
    """In the `former` names, a loop always added "rec", and the `name_scope` of a unit or a branch did not count."""
    own, owner = _name_scope(entry), entry.parent
    while owner is not None and _stands_for_owner(entry):
        if former or own is None:
            return param_scope(owner, former=former)
        entry, owner = owner, owner.parent
    own = _own_name(entry) if own is None else own
    if owner is None or own.startswith("/"):
        return own.strip("/")
    rec = "/rec" if owner.is_loop and (former or not has_name_scope(owner)) else ""
    return f"{param_scope(owner, former=former)}{rec}/{own}".strip("/")


def _own_name(entry: LayerEntry) -> str:
    return EXTRA.sub("", entry.path.rpartition("/")[2])


def _name_scope(entry: LayerEntry) -> str | None:
    return given if isinstance(given := entry.get("name_scope"), str) else None


def _stands_for_owner(entry: LayerEntry) -> bool:
    owner = entry.parent
    return owner is not None and (owner.masked_unit is entry or entry in owner.branches.values())
