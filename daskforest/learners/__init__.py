"""One package for each learning algorithm. Code outside this package reaches them through `api.registry`."""

BUILTIN_LEARNERS = {
    "forest": "daskforest.learners.forest.learner:RANDOM_FOREST",
    "extra": "daskforest.learners.forest.learner:EXTRA_TREES",
    "tree": "daskforest.learners.forest.learner:DECISION_TREE",
    "rotation": "daskforest.learners.forest.learner:ROTATION_ENSEMBLE",
    "boosting": "daskforest.learners.boosting.learner:BOOSTING",
    "evolved": "daskforest.learners.evolution.learner:EVOLUTION",
    "experts": "daskforest.learners.experts.learner:LOCAL_EXPERTS",
}
