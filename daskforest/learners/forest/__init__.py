"""Random forests, extra trees, single trees and rotation ensembles."""
