"""Where each result is in the page. It is the same in every run, so a link outlasts a new one."""

from collections import Counter
from collections.abc import Iterable
from urllib.parse import quote

from redkey_spec.results import Result


def address(subject: str, claim: str) -> str:
    """`SUBJECT/CLAIM`. What an address could take for its own syntax is percent-encoded."""
    return "/".join(quote(part, safe=":", errors="surrogatepass") for part in (subject, claim))


def addresses(results: Iterable[Result]) -> dict[int, str]:
    """By each result's `id`. Should two subjects have one name, the second gets a number."""
    found, seen = {}, Counter[str]()
    for result in results:
        own = address(result.subject, result.claim)
        seen[own] += 1
        found[id(result)] = own if seen[own] == 1 else f"{own}/{seen[own]}"
    return found
