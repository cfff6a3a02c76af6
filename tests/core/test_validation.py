from typing import Annotated

import pytest

from labctl.core.errors import InputError
from labctl.core.validation import Check, validate
from labctl.spec.value_types import Number


@pytest.mark.parametrize(("value", "message"), [(True, "must be a number"), (0, "should be greater than 0")])
def test_checks_that_are_nested_all_apply(value, message):
    with pytest.raises(InputError, match=message):
        validate(Annotated[Number[int], Check(gt=0)], value, lambda problem: problem.message)
