"""Round sizes up to a few common ones, so that fewer programs are compiled."""

from collections import defaultdict
from collections.abc import Hashable, Sequence


def padded_sizes(sizes: Sequence[int], kinds: Sequence[Hashable], waste: float, free: int = 0) -> list[int]:
    """Raise each size to one of the same kind, multiplying a group's total by at most about `waste`.

    Sizes below `free` count as that size, and zero stays zero.
    """
    members = defaultdict(list)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if sizes[index]:
            members[kinds[index]].append(index)

    padded = [0] * len(sizes)
    for indices in members.values():
        capacity = count = total = 0
        for index in indices:
            cost = max(sizes[index], free)
            count, total = count + 1, total + cost
            if capacity == 0 or (capacity * count > waste * total and capacity > waste * cost):
                capacity, count, total = sizes[index], 1, cost
            padded[index] = capacity
    return padded
