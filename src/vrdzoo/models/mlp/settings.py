"""The settings of the baselines on word vectors and boxes. `--help` prints the comments."""

from vrdzoo.errors import PositiveInt, Probability
from vrdzoo.training.settings import HeadSettings, PredicateLoss


class Settings(HeadSettings, kw_only=True, frozen=True):
    predicate_loss: PredicateLoss = "sigmoid"  # several predicates of a pair can be true; or softmax
    width: PositiveInt = 256  # of the two hidden layers
    dropout: Probability = 0.3  # after each hidden layer
