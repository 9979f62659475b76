"""The parameters of an evolved tree."""

from dataclasses import dataclass
from typing import Any, Self

from daskforest.core.errors import ParameterError
from daskforest.core.json_values import to_json_value
from daskforest.core.params import is_finite_number, is_integer_value, is_one_of, validate_parameter
from daskforest.model.tree_params import TreeParams, decode_tree_parameters
from daskforest.store.manifest import ManifestSection

TREE_TYPES = ("mixed", "univariate", "oblique")
MAX_EVOLVED_LEAVES = 4096
MAX_POPULATION_SIZE = 2**16
MAX_GENERATIONS = 10**5
MAX_TERMS = 64  # in one oblique split

_FORMAT_VERSION = 5


def _validate_integer_range(name: str, value: object, minimum: int, maximum: int) -> None:
    is_valid = is_integer_value(value, minimum, maximum)
    validate_parameter(name, value, is_valid, f"an integer from {minimum} to {maximum:,}")


def _is_in_unit_interval(value: float) -> bool:
    return is_finite_number(value) and 0 <= value <= 1


@dataclass(frozen=True)
class EvolutionParams(TreeParams):
    """The parameters of an evolved tree. docs/evolved.md describes them."""

    tree_type: str = "mixed"
    population_size: int = 64
    n_generations: int = 1000
    mutation_rate: float = 0.8
    crossover_rate: float = 0.2
    alpha: float | None = None
    term_cost: float = 0.2
    max_terms: int = 16
    n_iter_no_change: int | None = None

    def __post_init__(self) -> None:
        if self.is_regression:
            raise ParameterError(
                "an evolved tree predicts classes, but the task is regression; if the target's values are class "
                "labels, pass --task classification"
            )
        _validate_integer_range("max_leaf_nodes", self.max_leaf_nodes, 2, MAX_EVOLVED_LEAVES)
        _validate_integer_range("population_size", self.population_size, 2, MAX_POPULATION_SIZE)
        _validate_integer_range("n_generations", self.n_generations, 0, MAX_GENERATIONS)
        _validate_integer_range("max_terms", self.max_terms, 2, MAX_TERMS)
        rates = {
            "mutation_rate": self.mutation_rate,
            "crossover_rate": self.crossover_rate,
            "term_cost": self.term_cost,
        }
        for name, value in rates.items():
            validate_parameter(name, value, _is_in_unit_interval(value), "a number from 0 to 1")
        is_valid = self.alpha is None or _is_in_unit_interval(self.alpha)
        validate_parameter("alpha", self.alpha, is_valid, "a number from 0 to 1, or None")
        validate_parameter("tree_type", self.tree_type, is_one_of(self.tree_type, TREE_TYPES), " or ".join(TREE_TYPES))
        is_valid = self.n_iter_no_change is None or is_integer_value(self.n_iter_no_change, 1)
        validate_parameter("n_iter_no_change", self.n_iter_no_change, is_valid, "None or a positive integer")
        super().__post_init__()

    @classmethod
    def get_parameter_names(cls) -> tuple[str, ...]:
        return (
            "max_leaf_nodes",
            "max_depth",
            "class_weight",
            "tree_type",
            "population_size",
            "n_generations",
            "mutation_rate",
            "crossover_rate",
            "alpha",
            "term_cost",
            "max_terms",
            "n_iter_no_change",
            "positive_class",
        )

    @property
    def is_single_tree(self) -> bool:
        return True

    @property
    def allows_oblique_splits(self) -> bool:
        return self.tree_type != "univariate"

    def to_manifest(self) -> dict[str, Any]:
        values = {
            "tree_type": self.tree_type,
            "population_size": self.population_size,
            "n_generations": self.n_generations,
            "mutation_rate": self.mutation_rate,
            "crossover_rate": self.crossover_rate,
            "alpha": self.alpha,
            "term_cost": self.term_cost,
            "max_terms": self.max_terms,
            "n_iter_no_change": self.n_iter_no_change,
        }
        if self.alpha is None:  # format versions before 6 do not allow null
            del values["alpha"]
        values = self.encode_tree_parameters() | to_json_value(values)
        return {"kind": "evolution", "format_version": _FORMAT_VERSION, "growth": values}

    @classmethod
    def from_manifest(cls, section: ManifestSection) -> Self:
        """Decode the manifest's "growth" object."""
        return cls(
            **decode_tree_parameters(section),
            tree_type=section.get_value("tree_type"),
            population_size=section.get_value("population_size"),
            n_generations=section.get_value("n_generations"),
            mutation_rate=section.get_value("mutation_rate"),
            crossover_rate=section.get_value("crossover_rate"),
            alpha=section.get_value("alpha", default=None),
            term_cost=section.get_value("term_cost"),
            max_terms=section.get_value("max_terms"),
            n_iter_no_change=section.get_value("n_iter_no_change"),
        )
