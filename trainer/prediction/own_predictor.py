"""Answers JSON instances with the predictor that a custom loop's model brings."""

import contextlib
import json
import threading
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.errors import CorruptDataError, InputError
from trainer.networks import user_code
from trainer.own_model import OwnModel, predictor_of
from trainer.prediction.own_modules import OwnModules
from trainer.workspace.model_folder import CODE, ModelFolder


class Answer(NamedTuple):
    prediction: Any = None
    error: str | None = None
    is_bad_instance: bool = False  # or else an error is the predictor's own fault


class OwnPredictor:
    def __init__(self, model: str) -> None:
        folder = ModelFolder.open(model)
        self.name = predictor_of(folder)
        if not self.name:
            raise InputError(
                f"A custom loop wrote {folder.location} without a predictor, so it cannot answer. Run the loop "
                "with scorer= and predictor=package.module:function."
            )
        code = folder.read(CODE) if CODE in folder.completion.sha256 else None
        self._lock = threading.Lock()  # the user's function need not be safe for threads
        self._modules = OwnModules(self.name) if code else contextlib.nullcontext()
        with self._modules:
            start = user_code.load_function(self.name, code)
            try:
                self._predict = start(OwnModel(folder))
                if not callable(self._predict):
                    raise TypeError(f"it returned a {type(self._predict).__name__}, not a function")
            except Exception as error:  # the user's code may raise anything
                if isinstance(error, CorruptDataError) or user_code.is_not_its_fault(error):
                    raise
                traceback.print_exc()
                raise InputError(
                    f"The predictor {self.name} does not start: {user_code.described(error)}. Mend it, and run again."
                ) from None

    def answers(self, instances: Sequence[Any]) -> list[Answer]:
        """One for each instance. A batch that fails is halved until the instances at fault stand alone."""
        if not instances:
            return []
        try:
            return list(map(self._checked, self._call(instances)))
        except Exception as error:
            if len(instances) > 1:
                half = len(instances) // 2
                return self.answers(instances[:half]) + self.answers(instances[half:])
            if isinstance(error, ValueError):
                return [Answer(error=str(error) or "the predictor refuses it", is_bad_instance=True)]
            return [Answer(error=f"the predictor raised {user_code.described(error)}")]

    def _call(self, instances: Sequence[Any]) -> list[Any]:
        copies = json.loads(json.dumps(instances))  # it may change them, and they may be needed again
        with self._lock, self._modules:
            returned = self._predict(copies)
            predictions = None if isinstance(returned, dict | str) else list(returned)
        if predictions is None or len(predictions) != len(instances):
            raise TypeError("it must return a list with one prediction for each instance")
        return predictions

    @staticmethod
    def _checked(prediction: Any) -> Answer:
        try:
            return Answer(json.loads(json.dumps(prediction, allow_nan=False, default=_plain)))
        except (TypeError, ValueError) as error:
            return Answer(error=f"the predictor's answer is not JSON: {error}")


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars become lists and numbers."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()
