"""Groups from pairs. Their size is bounded, since a chain of look-alikes could otherwise swallow a whole set."""

from collections import defaultdict

LARGEST_GROUP = 16


class Groups:
    def __init__(self, largest: int = LARGEST_GROUP) -> None:
        self._largest = largest
        self._parents: dict[int, int] = {}
        self._sizes: dict[int, int] = defaultdict(lambda: 1)

    def root(self, member: int) -> int:
        while member in self._parents:
            self._parents[member] = member = self._parents.get(self._parents[member], self._parents[member])
        return member

    def join(self, first: int, second: int, bounded: bool = True) -> bool:
        """Whether two groups became one. Its root is the lower of theirs."""
        kept, joined = sorted((self.root(first), self.root(second)))
        if kept == joined or (bounded and self._sizes[kept] + self._sizes[joined] > self._largest):
            return False
        self._parents[joined] = kept
        self._sizes[kept] += self._sizes[joined]
        return True

    def members(self) -> list[list[int]]:
        """Of each group of two or more, its root first."""
        groups: dict[int, list[int]] = {}
        for member in sorted(self._parents):
            root = self.root(member)
            groups.setdefault(root, [root]).append(member)
        return list(groups.values())
