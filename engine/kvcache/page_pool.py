"""Hands out the KV pool's pages, and counts references to them."""

from kogtune.kernels.paging import NULL_PAGE


class PagePool:
    """A page is free while nothing refers to it. The null page is never handed out."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._references = [0] * size
        self._free = [page for page in reversed(range(size)) if page != NULL_PAGE]

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def references(self, page: int) -> int:
        return self._references[page]

    def allocate(self) -> int:
        """Return a free page, with one reference."""
        page = self._free.pop()
        self._references[page] = 1
        return page

    def retain(self, page: int) -> None:
        assert self._references[page] > 0
        self._references[page] += 1

    def release(self, page: int) -> None:
        assert self._references[page] > 0
        self._references[page] -= 1
        if not self._references[page]:
            self._free.append(page)
