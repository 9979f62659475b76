"""The table t.csv, and the command that trains the model m on it."""

from tests.tables import make_mixed_table

X, Y = make_mixed_table()
TRAIN_COMMAND = ["train", "t.csv", "--target", "y", "--model", "m", "--trees", 3]


def write_training_table(target="binary", features=X):
    """Write t.csv in the current directory. Its column y is `Y[target]`."""
    features.assign(y=Y[target]).to_csv("t.csv", index=False)
