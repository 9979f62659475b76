"""Training, loading and applying models of any learner. It imports no scikit-learn and prints nothing."""
