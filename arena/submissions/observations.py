"""The observations and configurations that an agent receives. They are copies, which it may mutate."""

from typing import Any

# A patch is the path of keys to a container in the observation, and new values for some of its keys.
ObservationPatches = list[tuple[tuple[Any, ...], dict[Any, Any]]]


class Struct(dict[str, Any]):
    """Equivalent to the official class: setting an attribute sets its key too, but not the reverse."""

    def __init__(self, **entries: Any) -> None:
        entries.pop("items", None)  # as an attribute it would hide the method
        super().__init__(entries)
        vars(self).update(entries)

    def __setattr__(self, key: str, value: Any) -> None:
        vars(self)[key] = self[key] = value


_set_attributes = vars(Struct)["__dict__"].__set__
_allocate_dict, _fill_dict = dict.__new__, dict.update


def copy_as_struct(value: Any) -> Any:
    """Return a deep copy of the JSON-like `value`, in which each dict is a `Struct`."""
    if type(value) is dict:
        return Struct(**{key: copy_as_struct(item) for key, item in value.items()})
    if type(value) is list:
        return list(map(copy_as_struct, value))
    return value


class ObservationCache:
    """A worker's current observation of one game, which patches keep up to date."""

    def __init__(self) -> None:
        self._observation: dict[str, Any] = {}
        self._dict_tiles: set[tuple[int, int, int]] = set()  # (owner, y, x) of each tile that is a dict

    def apply_patches(self, patches: ObservationPatches) -> None:
        """Update the observation in place with `patches`, in order."""
        for path, changes in patches:
            container = self._observation
            for key in path:
                container = container[key]
            if type(container) is dict:
                container.update(changes)
                if "farms" in changes:
                    self._find_dict_tiles()
            else:
                _, owner, _, y = path
                for x, tile in changes.items():
                    container[x] = tile
                    if type(tile) is dict:
                        self._dict_tiles.add((owner, y, x))
                    else:
                        self._dict_tiles.discard((owner, y, x))

    def copy_observation(self) -> Struct:
        """Return a deep copy as `copy_as_struct` does, but several times faster by using the layout."""
        observation = self._observation.copy()
        farms = observation["farms"] = list(map(_copy_farm, observation["farms"]))
        for owner, y, x in self._dict_tiles:
            row = farms[owner]["tiles"][y]
            row[x] = _create_struct(row[x].copy())
        private, market = observation["private"], observation["market"].copy()
        observation["private"] = _create_struct(
            {
                "shed": _create_struct(private["shed"].copy()),
                "seeds": _create_struct(private["seeds"].copy()),
                "inventories": [_create_struct(bag.copy()) for bag in private["inventories"]],
            }
        )
        for key, value in market.items():
            market[key] = copy_as_struct(value) if key == "params" else _create_struct(value.copy())
        observation["market"] = _create_struct(market)
        observation["town"] = _create_struct({"unlocked_shops": observation["town"]["unlocked_shops"].copy()})
        return _create_struct(observation)

    def _find_dict_tiles(self) -> None:
        self._dict_tiles = {
            (owner, y, x)
            for owner, farm in enumerate(self._observation["farms"])
            for y, row in enumerate(farm["tiles"])
            for x, tile in enumerate(row)
            if type(tile) is dict
        }


def _copy_farm(original: dict[str, Any]) -> Struct:
    farm = original.copy()
    farm["tiles"] = list(map(list.copy, farm["tiles"]))
    farm["farmer"] = farm["farmer"].copy()
    farm["hands"] = list(map(list.copy, farm["hands"]))
    farm["unlocked_quadrants"] = farm["unlocked_quadrants"].copy()
    return _create_struct(farm)


def _create_struct(entries: dict[str, Any]) -> Struct:
    """Return `Struct(**entries)` faster, by taking ownership of `entries`."""
    struct = _allocate_dict(Struct)
    _fill_dict(struct, entries)
    _set_attributes(struct, entries)
    return struct
