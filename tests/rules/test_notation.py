"""Rules print as they are written, and a rule that cannot be right is refused with the reason."""

from dataclasses import replace

import pytest
import torch

from shardwise.errors import UsageError
from shardwise.rules.registry import register, rule_for
from shardwise.rules.rule import parse
from tests.rules.calls import aten, call_of, x

ids = torch.zeros(5, 2, dtype=torch.int64)
attention = aten._scaled_dot_product_flash_attention_for_cpu.default


@pytest.mark.parametrize(
    ("op", "args", "text"),
    [
        (aten.mm.default, (x(2, 3), x(3, 4)), "m k, k n -> m n; linear self; linear mat2"),
        (aten.mul.Tensor, (x(2, 1, 4), x(3, 4)), "a _ c, b c -> a b c; linear self; linear other"),
        (aten.mean.dim, (x(2, 3), [1], True), "a b -> a _; reduce mean; linear self"),
        (aten.nansum.default, (x(2, 3),), "a b -> ()"),
        (aten.view.default, (x(6, 4), [2, 12]), "(a b) c -> a (b c); moves self"),
        (aten.view.default, (x(5, 2, 3, 4), [5, 3, 2, 4]), "a _ _ c -> a _ _ c; moves self"),
        (aten.split.Tensor, (x(2, 12), 4, 1), "a (3 part) -> a part, a part, a part; moves self"),
        (aten.embedding.default, (x(7, 3), ids), "v d, a b -> a b d; moves weight"),
        (aten.zeros.default, ([2, 3],), "-> a b; size=shape"),
        (
            attention,
            (x(2, 9, 5, 8), x(2, 3, 5, 8), x(2, 3, 5, 8), 0.0, True),
            "b (h g) _ _, b h _ _, b h _ _ -> b (h g) _ _, b (h g) _; linear value -> 0",
        ),
        (
            aten.convolution.default,
            (x(2, 6, 5), x(4, 3, 3), None, [1], [0], [1], False, [0], 2),
            "n (g c) _, (g o) c _ -> n (g o) _; linear input; linear weight; groups=g",
        ),
    ],
)
def test_a_rule_prints_in_the_notation_that_reads_it_back(op, args, text):
    call = call_of(op, *args)
    rule = rule_for(call)
    assert str(rule) == text
    sizes = {name: factor.size for name, factor in rule.factors.items()}
    assert parse(call, text, **sizes) == replace(rule, kernel=None, exchange=None)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("m k, k n", 'needs one "->"'),
        ("m k -> m n", "lists 1 operands, but there are 2"),
        ("m k j, k n -> m n", r"gives 3 dimensions to float64\[2, 3\]"),
        ("m k, n k -> m n", "in one place and"),
        ("m m, k n -> m n", "names a factor twice"),
        ("m k, k n -> m [n]", "is no dimension"),
        ("m k, k (a b) -> m (a b)", "do not settle"),
        ("m k, k (3 n) -> m (3 n)", "needs a multiple of 3, not 4"),
        ("m k, k n -> m n; lineal self", "is no clause"),
        ("m k, k n -> m n; linear x", "Choose from self, mat2"),
        ("m k, k n -> m n; linear", "Choose from self, mat2"),
        ("m k, k n -> m n; linear self -> 1", "list results by number"),
        ("m k, k n -> m n; reduce prod", "one of sum, mean, max, min"),
        ("m k, k n -> m n; width=n", '"width" is no argument'),
        ("m k, k n -> m n; self=shape", "must set a number"),
    ],
)
def test_a_rule_that_does_not_fit_says_why(text, reason):
    with pytest.raises(UsageError, match=reason):
        parse(call_of(aten.mm.default, x(2, 3), x(3, 4)), text)


@pytest.mark.parametrize(
    ("op", "rule", "samples", "reason"),
    [
        (torch.mm, "m k, k n -> m n", (), "is no operator"),
        ("nansun", "a -> ()", (), "Did you mean nansum"),
        (aten.sum, "a -> ()", (), "several overloads"),
        (aten.add_.Tensor, "a, a -> a", (), "changes its arguments"),
        (aten.mm.default, "m k k n", (), "cannot be read"),
        (aten.mm.default, 3, (), "must be a line"),
        (aten.mm.default, "m k, k n -> m n", (x(2, 3), x(3, 4)), "must be a tuple of arguments"),
    ],
)
def test_register_refuses_at_once(op, rule, samples, reason):
    with pytest.raises(UsageError, match=reason):
        register(op, rule, samples=samples)
