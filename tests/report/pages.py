"""Reading a report that is open in the browser."""


def texts(scope, selector):
    return scope.locator(selector).all_text_contents()


def chart(page, title):
    return page.locator(f'figure:has([aria-label="{title}"])')


def figures(page, within):
    """The large numbers, by their labels."""
    return dict(zip(texts(page, f"{within} .figure span"), texts(page, f"{within} .figure b"), strict=True))


def styles(scope, selector, name):
    return scope.locator(selector).evaluate_all("(nodes, name) => nodes.map((n) => getComputedStyle(n)[name])", name)
