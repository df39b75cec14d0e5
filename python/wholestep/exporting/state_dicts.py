"""Lays the stored tensors out as their modules' and optimizers' own `state_dict`s."""

from typing import Any

from torch import Tensor

from wholestep.exporting import regions, trees
from wholestep.exporting.dry_run import DryRun
from wholestep.exporting.settings import Setting, settings_of
from wholestep.exporting.snapshots import Snapshot
from wholestep.exporting.trees import TensorRef
from wholestep.torch_internals import storage_id


class StateDicts:
    """Of the modules and optimizers that a dry run used. Make it before the dry run is undone."""

    def __init__(self, dry_run: DryRun, after: Snapshot) -> None:
        self.settings: dict[str, Setting] = {}
        self._snapshot = after
        self._state_dicts: dict[str, Any] = {}
        touched = set(map(storage_id, dry_run.windows.values()))
        for name, module in after.modules.items():
            tensors = filter(self._stand_in, [*module.parameters(), *module.buffers()])
            # Of memory that is shared with NumPy or a file, capture reads only a copy.
            if any(storage_id(x) in touched or not x.untyped_storage().resizable() for x in tensors):
                entries = self._layout(dict(module.state_dict(keep_vars=True)))
                self._state_dicts[name] = {key: entry for key, entry in entries.items() if entry is not None}
        for name, optimizer in after.optimizers.items():
            parameters = (x for group in optimizer.param_groups for x in group["params"])
            if any(self._stand_in(x) and storage_id(x) in dry_run.written for x in parameters):
                self._state_dicts[name] = self._layout(optimizer.state_dict())
                self.settings |= settings_of(name, optimizer)

    def _layout(self, tree: object) -> Any:
        return trees.map_tree(lambda _, leaf: self._stand_in(leaf), "", tree)

    def _stand_in(self, leaf: object) -> object:
        """None for what cannot be stored."""
        if isinstance(leaf, Tensor):
            return self._ref_to(self._snapshot.names.get(id(leaf), ""))
        return trees.plain(leaf) if trees.is_json(trees.plain(leaf)) else None

    def _ref_to(self, name: str) -> TensorRef | None:
        if (part := self._snapshot.tensors.get(name)) is None:
            return None
        name, whole = self._snapshot.stored[storage_id(part)]
        return TensorRef(name, window=regions.window_in(whole, part)) if whole.dtype == part.dtype else None

    def hyperparameters(self, settable: set[str]) -> dict[str, object]:
        return {
            name: TensorRef(name, is_number=True) if name in settable else self._stand_in(setting.value)
            for name, setting in self.settings.items()
        }

    def state_layout(self, used: set[str], settable: set[str]) -> dict[str, Any]:
        """Each owner's `state_dict`, then the other tensors that lie in `used`."""
        for name in settable:
            setting = self.settings[name]
            group = self._state_dicts[setting.optimizer]["param_groups"][setting.group_number]
            setting._replace(group=group).put(TensorRef(name, is_number=True))
        listed = set(trees.leaves("", self._state_dicts).values())
        others = {name: self._ref_to(name) for name in self._snapshot.tensors}
        return self._state_dicts | {
            k: x for k, x in others.items() if x and x.name in used and x not in listed
        }
