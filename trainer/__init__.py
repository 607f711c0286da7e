"""Tasks, optimizers, inputs, and the loop that trains them."""

from rebec.trainer import optimizers, schedules
from rebec.trainer.data.base import BaseInput
from rebec.trainer.data.text import TextInput
from rebec.trainer.learner import Learner
from rebec.trainer.task import SingleTask

__all__ = ["BaseInput", "Learner", "SingleTask", "TextInput", "optimizers", "schedules"]
