"""Where torch rounds a 16-bit product, quotient or number depends on the operator and the form of its operands."""

from functools import partial

import pytest
import torch

from .compare import native, python_loop

OPERATORS = {
    "mul": torch.mul,
    "div": torch.div,
    "floor": partial(torch.div, rounding_mode="floor"),
    "trunc": partial(torch.div, rounding_mode="trunc"),
    "floor_divide": torch.floor_divide,
}

FORMS = {
    "tensors": lambda a, b: (a, b),
    "a number second": lambda a, b: (a, 0.3),
    "a number first": lambda a, b: (77.7, b),
    "a number and one element": lambda a, b: (77.7, b[0]),
    "one element second": lambda a, b: (a, b[:1]),
    "a double second": lambda a, b: (a, b[0].double() * 1.001),
    "a double first": lambda a, b: (a[0].double() * 1.001, b),
    "expanded": lambda a, b: (a, b[0].expand_as(a)),
    "expanded and copied": lambda a, b: (a, b[0].expand_as(a).contiguous()),
    "expanded integers": lambda a, b: (a, (b[0].abs() * 900 + 1).long().expand_as(a)),
    "broadcast": lambda a, b: (a, b[:3, None]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_products_and_quotients(form, dtype):
    def step(count, x):
        return count + 1, {name: operator(*FORMS[form](*x)) for name, operator in OPERATORS.items()}

    arguments = step, torch.zeros(()), (100 * torch.randn(200, 37).to(dtype), torch.randn(200, 37).to(dtype))
    torch.testing.assert_close(native(*arguments), python_loop(*arguments), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: 1.01 ** (100 * x),
        lambda x: (15 * x) ** 3.3,
        lambda x: torch.xlogy(100 * x, 1.003),
        lambda x: torch.xlogy(1.003, x),
        lambda x: (0.49 + x / 50).logit(),
        lambda x: (0.49 + x / 50).logit(1e-3),
    ],
)
def test_roundings_that_a_function_magnifies(function, dtype):
    # The first steps hide the difference from the check against torch.
    xs = torch.cat([torch.zeros(8, 37), torch.rand(200, 37)]).to(dtype)
    arguments = lambda count, x: (count + 1, function(x)), torch.zeros(()), xs
    torch.testing.assert_close(
        native(*arguments), python_loop(*arguments), rtol=torch.finfo(dtype).eps, atol=1e-7
    )
