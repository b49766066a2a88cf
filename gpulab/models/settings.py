"""Weights give the right result only with the settings that they were trained with, so a `state_dict` records those."""

import math
from typing import Any

from torch import nn

from gpulab.layers.torch_internals import metadata_of


def agree(saved: object, own: object) -> bool:
    if isinstance(saved, float) and isinstance(own, float):
        return math.isclose(saved, own, rel_tol=1e-6)  # one may have passed through float32
    return saved is None or own is None or saved == own


class RecordsSettings(nn.Module):
    """The settings go into the metadata that torch keeps beside a `state_dict`, so its keys stay as they are."""

    def _settings(self) -> dict[str, object]:
        """Plain values, which `torch.load` accepts. None stands for one that is not known."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, object], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if metadata := metadata_of(destination):
            metadata[prefix[:-1]]["settings"] = self._settings()

    def _load_from_state_dict(self, state_dict: dict[str, object], prefix: str, *args: Any, **kwargs: Any) -> None:
        """torch calls this before it copies any of the parts' weights, so a refusal leaves them as they were."""
        metadata = args[0]
        saved = metadata.get("settings", {})
        differences = [
            f"{name}={saved[name]!r}, but this {type(self).__name__} has {name}={own!r}"
            for name, own in self._settings().items()
            if not agree(saved.get(name), own)
        ]
        if differences:
            raise RuntimeError(
                f"The weights were saved with {', and with '.join(differences)}. Build the model with the saved "
                "settings. To use the weights with others on purpose, load dict(state_dict)."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
