"""Random patterns for property tests, each beside a plain definition of its tiles."""

import math

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from blocksparse import BlockPattern2d as P

seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)

small = st.integers(0, 13)
indices = st.lists(small, max_size=6)


def with_definition(block):
    """A strategy for (pattern, function of row and column)."""

    def drawn(per_row, seed):
        pattern = P.random(block, per_row, seed)
        return pattern, pattern.is_active

    def boxed(axes):
        shape, window = [half * 2 + 1 + spare for half, spare in axes], [half * 2 + 1 for half, _ in axes]

        def sees(r, c):
            if max(r, c) >= math.prod(shape):
                return False
            # The box is the `window` coordinates that are nearest to the query's.
            cells = zip(np.unravel_index(r, shape), np.unravel_index(c, shape), shape, window, strict=True)
            return all(j in sorted(range(n), key=lambda x: abs(x - i))[:w] for i, j, n, w in cells)

        return P.neighborhood(block, shape, window), sees

    leaves = st.one_of(
        st.just((P.dense(block), lambda r, c: c <= r)),
        st.just((P.full(block), lambda r, c: True)),
        st.builds(
            lambda ps: (P.from_pairs(block, ps), lambda r, c: (r, c) in ps), st.sets(st.tuples(small, small))
        ),
        st.builds(lambda b, a: (P.window(block, b, a), lambda r, c: r - b <= c <= r + a), small, small),
        st.builds(lambda cs: (P.columns(block, cs), lambda r, c: c in cs), indices),
        st.builds(lambda rs: (P.rows(block, rs), lambda r, c: r in rs), indices),
        st.builds(
            lambda s, o: (P.strided(block, s, o % s), lambda r, c: c % s == o % s), st.integers(1, 5), small
        ),
        st.builds(lambda s: (P.segments(block, s), lambda r, c: r // s == c // s), st.integers(1, 5)),
        st.builds(drawn, st.integers(0, 6), small),
        st.builds(boxed, st.lists(st.tuples(st.integers(0, 1), st.integers(0, 3)), min_size=1, max_size=3)),
    )

    def operators(inner):
        return st.one_of(
            st.builds(lambda a, b: (a[0] | b[0], lambda r, c: a[1](r, c) or b[1](r, c)), inner, inner),
            st.builds(lambda a, b: (a[0] & b[0], lambda r, c: a[1](r, c) and b[1](r, c)), inner, inner),
            st.builds(lambda a, b: (a[0] - b[0], lambda r, c: a[1](r, c) and not b[1](r, c)), inner, inner),
            st.builds(lambda a: (~a[0], lambda r, c: not a[1](r, c)), inner),
        )

    return st.recursive(leaves, operators, max_leaves=6)


defined_patterns = st.one_of([with_definition(block) for block in (1, 2, 3)])
patterns = defined_patterns.map(lambda pair: pair[0])
