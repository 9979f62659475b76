"""The parameters of random forests, extra trees, single trees and rotation ensembles."""

from dataclasses import dataclass, replace
from typing import Any, Self

from daskforest.model.tree_params import TreeParams, decode_tree_parameters
from daskforest.store.manifest import ManifestSection

# A model is saved with the lowest format version that can represent it.
_FOREST_FORMAT_VERSION = 1
_ROTATION_FORMAT_VERSION = 2


@dataclass(frozen=True)
class ForestParams(TreeParams):
    """The parameters of trees that are grown independently of each other and averaged."""

    @property
    def is_single_tree(self) -> bool:
        return self.learner == "tree"

    @property
    def has_rotations(self) -> bool:
        return self.learner == "rotation"

    @property
    def parameters(self) -> dict[str, Any]:
        values = super().parameters
        if not self.has_rotations:
            del values["n_rotations"]
        return values

    def with_n_estimators(self, n_estimators: int) -> Self:
        """Return a copy with `n_estimators` trees. The parameters of a single tree become those of a forest."""
        return replace(self, n_estimators=n_estimators, learner="forest" if self.is_single_tree else self.learner)

    def to_single_tree(self) -> Self:
        return replace(super().to_single_tree(), learner="tree")

    def to_manifest(self) -> dict[str, Any]:
        format_version = _ROTATION_FORMAT_VERSION if self.has_rotations else _FOREST_FORMAT_VERSION
        return {"kind": "forest", "format_version": format_version, "growth": self.encode_tree_parameters()}

    @classmethod
    def from_manifest(cls, section: ManifestSection) -> Self:
        """Decode the parameters, which the manifest stores under the key "growth"."""
        return cls(**decode_tree_parameters(section))
