from collections.abc import Sequence

from dd_sdk.documents import Json


def usage_of(witnessed: Sequence[Json]) -> Json | None:
    return None
